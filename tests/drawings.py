"""Readers' objects, written attribute by attribute as viewers and planning systems write them."""

import highdicom as hd
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.sr.coding import Code
from scipy.spatial.transform import Rotation

from gateway.demo import phantoms, records
from gateway.dicom.headers import PATIENT_AND_STUDY
from gateway.fhir.catalogue import Catalogue
from gateway.routing import lesions
from gateway.settings import Vocabulary
from inference.measuring import long_axis_mm
from tests.scans import study_of

CATALOGUE = Catalogue(Vocabulary(patient_id_system=records.SYSTEM))
NEOPLASM, CYST = Code("108369006", "SCT", "Neoplasm"), Code("367643001", "SCT", "Cyst")
TISSUE, KIDNEY = Code("85756007", "SCT", "Tissue"), phantoms.KIDNEY
LONG_AXIS, SHORT_AXIS = Code("103339001", "SCT", "Long axis"), Code("G-A186", "SRT", "Short Axis")
FINDING, SITE = Code("121071", "DCM", "Finding"), Code("363698007", "SCT", "Finding Site")


def item(**attributes):
    """None leaves an attribute out."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        if value is not None:
            setattr(dataset, keyword, value)
    return dataset


def coded(code):
    return [item(CodeValue=code[0], CodingSchemeDesignator=code[1], CodeMeaning=code[2])]


def cite(image, frame=None):
    return item(
        ReferencedSOPClassUID=image.SOPClassUID,
        ReferencedSOPInstanceUID=image.SOPInstanceUID,
        ReferencedFrameNumber=frame,
    )


def flat(points):
    return np.ravel(points).astype(float).tolist()


def blank_ct(shape=(12, 64, 64), spacing=(2, 1, 1), turn=(0, 0, 0), shear=0, **attributes):
    """Slices that are turned by these angles in degrees. `shear` tilts the gantry."""
    who = {"PatientID": "P1", "StudyDate": "20200310", "BodyPartExamined": "ABDOMEN"}
    slices = phantoms.ct_series(np.zeros(shape), phantoms.Grid(shape, spacing), who | attributes)
    rotation = Rotation.from_euler("xyz", turn, degrees=True)
    for index, one in enumerate(slices):
        position = np.add(one.ImagePositionPatient, (0, shear * index, 0))
        one.ImagePositionPatient = flat(rotation.apply(position).round(4))
        one.ImageOrientationPatient = flat(rotation.apply(np.eye(3)[:2]).round(7))
    return slices


def in_space(image, pixels):
    """PS3.3 equation C.7.6.2.1-1, for (column, row) with the first pixel's centre at (0, 0)."""
    across, down = np.reshape(image.ImageOrientationPatient, (2, 3)).astype(float)
    columns, rows = np.reshape(pixels, (-1, 2)).T[:, :, None]
    between_rows, between_columns = map(float, image.PixelSpacing)
    steps = columns * between_columns * across + rows * between_rows * down
    return np.array(image.ImagePositionPatient, float) + steps


def ring(centre, radius, count=90):
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return np.c_[np.cos(angles), np.sin(angles)] * radius + centre


def square(left, top, side):
    """Along the pixels' edges, around `side` by `side` of them."""
    return np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * side + (left - 0.5, top - 0.5)


def derived(image, sop_class, modality, **attributes):
    shared = {keyword: image.get(keyword) for keyword in (*PATIENT_AND_STUDY, "StudyInstanceUID")}
    own = {
        "SOPClassUID": sop_class,
        "SOPInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "Modality": modality,
        "Manufacturer": phantoms.MAKER,
        "SyntheticData": "YES",
        "SeriesNumber": 9,
        "InstanceNumber": 1,
    }
    dataset = item(**shared | own | attributes)
    dataset.file_meta = FileMetaDataset(item(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    return dataset


def contour(image, pixels, kind="CLOSED_PLANAR", cited=True, frame=None):
    points = in_space(image, pixels)
    return item(
        ContourImageSequence=[cite(image, frame)] if cited else None,
        ContourGeometricType=kind,
        NumberOfContourPoints=len(points),
        ContourData=flat(points.round(3)),
    )


def structure_set(slices, *rois, time="090000", **attributes):
    """Each ROI is a name, an interpreted type and its contours."""
    space, numbered = slices[0].FrameOfReferenceUID, list(enumerate(rois, start=1))
    series = item(SeriesInstanceUID=slices[0].SeriesInstanceUID)
    study = item(RTReferencedSeriesSequence=[series])
    own = {
        "StructureSetLabel": "Plan 1",
        "StructureSetDate": "20200310",
        "StructureSetTime": time,
        "ReferencedFrameOfReferenceSequence": [
            item(FrameOfReferenceUID=space, RTReferencedStudySequence=[study])
        ],
        "StructureSetROISequence": [
            item(ROINumber=n, ReferencedFrameOfReferenceUID=space, ROIName=roi[0])
            for n, roi in numbered
        ],
        "ROIContourSequence": [
            item(ReferencedROINumber=n, ContourSequence=roi[2]) for n, roi in numbered
        ],
        "RTROIObservationsSequence": [
            item(ObservationNumber=n, ReferencedROINumber=n, RTROIInterpretedType=roi[1])
            for n, roi in numbered
        ],
    }
    return derived(slices[0], uid.RTStructureSetStorage, "RTSTRUCT", **own | attributes)


def graphic(kind, points, units="PIXEL", **attributes):
    return item(
        GraphicAnnotationUnits=units,
        GraphicDimensions=2,
        NumberOfGraphicPoints=len(points),
        GraphicData=flat(points),
        GraphicType=kind,
        **attributes,
    )


def compound(kind, points, number=1, units="PIXEL", **attributes):
    return item(
        CompoundGraphicInstanceID=number,
        CompoundGraphicUnits=units,
        GraphicData=flat(points),
        CompoundGraphicType=kind,
        **attributes,
    )


def caption(words, at, units="PIXEL", size=(6, 2), **attributes):
    return item(
        BoundingBoxAnnotationUnits=units,
        UnformattedTextValue=words,
        BoundingBoxTopLeftHandCorner=flat(at),
        BoundingBoxBottomRightHandCorner=flat(np.add(at, size)),
        **attributes,
    )


def annotation(image, *parts, frame=None, layer="MEASURE"):
    def having(keyword):
        return [part for part in parts if keyword in part] or None

    return item(
        ReferencedImageSequence=[cite(image, frame)] if image else None,
        GraphicLayer=layer,
        TextObjectSequence=having("UnformattedTextValue"),
        GraphicObjectSequence=having("GraphicType"),
        CompoundGraphicSequence=having("CompoundGraphicType"),
    )


def presentation(images, *annotations, area=None, time="090000", **attributes):
    corners = area or ([1, 1], [images[0].Columns, images[0].Rows])
    own = {
        "ContentLabel": "GSPS",
        "ContentCreatorName": "Reader^One",
        "PresentationCreationDate": "20200310",
        "PresentationCreationTime": time,
        "PresentationLUTShape": "IDENTITY",
        "ReferencedSeriesSequence": [
            item(
                SeriesInstanceUID=images[0].SeriesInstanceUID,
                ReferencedImageSequence=list(map(cite, images)),
            )
        ],
        "DisplayedAreaSelectionSequence": [
            item(
                DisplayedAreaTopLeftHandCorner=list(corners[0]),
                DisplayedAreaBottomRightHandCorner=list(corners[1]),
                PresentationSizeMode="SCALE TO FIT",
                PresentationPixelAspectRatio=[1, 1],
            )
        ],
        "GraphicAnnotationSequence": list(annotations) or None,
    }
    sop_class = uid.GrayscaleSoftcopyPresentationStateStorage
    return derived(images[0], sop_class, "PR", **own | attributes)


def content(kind, name, *children, **attributes):
    return item(
        RelationshipType="CONTAINS",
        ValueType=kind,
        ConceptNameCodeSequence=name and coded(name),
        ContentSequence=list(children) or None,
        **attributes,
    )


def answer(name, code):
    return content("CODE", name, ConceptCodeSequence=coded(code))


def scoord(image, kind, points, frame=None, name=None):
    source = content("IMAGE", None, ReferencedSOPSequence=[cite(image, frame)])
    return content("SCOORD", name, source, GraphicType=kind, GraphicData=flat(points))


def scoord3d(image, kind, points):
    space = {"ReferencedFrameOfReferenceUID": image.FrameOfReferenceUID}
    return content("SCOORD3D", None, GraphicType=kind, GraphicData=flat(points), **space)


def number(name, value, *shapes, unit="mm"):
    measured = item(NumericValue=value, MeasurementUnitsCodeSequence=coded((unit, "UCUM", unit)))
    return content("NUM", name, *shapes, MeasuredValueSequence=[measured])


def group(*children, finding=NEOPLASM, site=KIDNEY, name="Finding 1", tracking=None):
    return content(
        "CONTAINER",
        ("125007", "DCM", "Measurement Group"),
        content("TEXT", ("112039", "DCM", "Tracking Identifier"), TextValue=name),
        content("UIDREF", ("112040", "DCM", "Tracking UID"), UID=tracking or uid.generate_uid()),
        *[answer(key, code) for key, code in ((FINDING, finding), (SITE, site)) if code],
        *children,
    )


def ohif(tool, label, *children):
    """The label is a finding site in a scheme of its own, and the tool is the tracking ID."""
    typed = label and ("CORNERSTONEFREETEXT", "CORNERSTONEJS", label)
    return group(*children, finding=None, site=typed, name=f"Cornerstone3DTools@^0.1.0:{tool}")


def report(image, *groups, time="090000", replaces=None, **attributes):
    earlier = replaces and [
        item(ReferencedSeriesSequence=[item(ReferencedSOPSequence=[cite(replaces)])])
    ]
    return derived(
        image,
        uid.Comprehensive3DSRStorage,
        "SR",
        ContentDate="20200310",
        ContentTime=time,
        PredecessorDocumentsSequence=earlier,
        ValueType="CONTAINER",
        ConceptNameCodeSequence=coded(("126000", "DCM", "Imaging Measurement Report")),
        ContentSequence=[content("CONTAINER", ("126010", "DCM", "Imaging Measurements"), *groups)],
        **attributes,
    )


def segmentation(slices, *segments, kind="BINARY", time="090000", series=None, **options):
    """Each segment is a code, a label and its voxels. Written by highdicom."""
    descriptions = [
        hd.seg.SegmentDescription(n, label, TISSUE, code, "MANUAL")
        for n, (code, label, _) in enumerate(segments, start=1)
    ]
    voxels = np.stack([voxels for *_, voxels in segments], axis=-1)
    written = hd.seg.Segmentation(
        slices,
        voxels if kind == "FRACTIONAL" else voxels.astype(np.uint8),
        kind,
        descriptions,
        series or uid.generate_uid(),
        2,
        uid.generate_uid(),
        1,
        phantoms.MAKER,
        phantoms.MAKER,
        "1",
        "1",
        **{"transfer_syntax_uid": uid.ExplicitVRLittleEndian} | options,
    )
    written.ContentDate, written.ContentTime, written.SyntheticData = "20200310", time, "YES"
    return written


def rejection(*rejected):
    """IHE IOCM: rejected for quality reasons."""
    return derived(
        rejected[0],
        uid.KeyObjectSelectionDocumentStorage,
        "KO",
        ConceptNameCodeSequence=coded(("113001", "DCM", "Rejected for Quality Reasons")),
        ContentSequence=[content("IMAGE", None, ReferencedSOPSequence=[cite(r)]) for r in rejected],
    )


def find(folder, *datasets, organ="kidney"):
    """In a folder of its own each time."""
    own = folder / uid.generate_uid()
    return lesions.find(study_of(own, datasets), organ, CATALOGUE)


def sizes(found):
    outlined = [long_axis_mm(outline.mask) for outline in found.outlines]
    return sorted(outlined + [m.length_mm for m in found.marks if m.length_mm], reverse=True)


def said(found):
    return " ".join(found.notes)


def painted(found, slices):
    """The outlines' voxels, on the slices that they lie on. Any other place is an error."""
    origin, across, down = in_space(slices[0], [(0, 0), (1, 0), (0, 1)])
    step = (in_space(slices[-1], (0, 0))[0] - origin) / (len(slices) - 1)
    voxels = np.zeros((len(slices), slices[0].Rows, slices[0].Columns), bool)
    for outline in found.outlines:
        axes = np.c_[step, down - origin, across - origin]
        indices = np.linalg.solve(axes, (outline.mask.points() - origin).T)
        assert np.abs(indices - np.rint(indices)).max() < 0.01 and indices.min() > -0.5
        voxels[tuple(np.rint(indices).astype(int))] = True
    return voxels
