"""Writes an IHE IOCM rejection note: a Key Object Selection (TID 2010) of withdrawn objects."""

from collections.abc import Sequence

import highdicom as hd
from pydicom import Dataset
from pydicom.sr.coding import Code

from gateway.dicom.writing import finish, identification, observer
from gateway.edition import Edition, one_line

# An archive may go on showing what is rejected only for quality.
REJECTION_TITLE = Code("113037", "DCM", "Rejected for Patient Safety Reasons")


def rejection_note(edition: Edition, source: Dataset, rejected: Sequence[Dataset]) -> Dataset:
    """`rejected` are our own objects in the study of `source`."""
    content = hd.ko.KeyObjectSelection(
        document_title=REJECTION_TITLE,
        referenced_objects=rejected,
        observer_device_context=observer(edition),
        description=one_line(edition.withdrawal),
    )
    note = hd.ko.KeyObjectSelectionDocument(
        evidence=rejected,
        content=content,
        **identification(edition, "rejection", source.StudyInstanceUID),
    )
    for each in note.ContentSequence:
        # TID 2010 gives a reference no concept name.
        if "ReferencedSOPSequence" in each:
            del each.ConceptNameCodeSequence
    finish(note, edition, source)
    return note
