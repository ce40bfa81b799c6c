"""Asks the join for single features of a record, as a manifest's input would."""

from datetime import date

from gateway.demo import records
from gateway.fhir.catalogue import Catalogue
from gateway.fhir.chart import Chart
from gateway.fhir.folder import Files
from gateway.fhir.record import read_patient, read_record
from gateway.routing import inputs
from gateway.routing.history import History
from gateway.routing.lesions import Lesions
from gateway.routing.population import Population
from gateway.routing.selection import Episode
from gateway.settings import Vocabulary
from inference.terms import Input
from inference.values import Feature
from tests.ward import SCAN_DAY


class Reader:
    def __init__(self, paths, who="P1", organ="kidney", side="right", day=SCAN_DAY, **vocabulary):
        self.files, self.who = Files.under(*paths), who
        self.catalogue = Catalogue(Vocabulary(patient_id_system=records.SYSTEM, **vocabulary))
        self.organ, self.side, self.day = organ, side, date.fromisoformat(day)
        self.notes = []

    def answer(self, feature, **declared):
        entry = self.catalogue.features.get(feature)
        defaults = {"window": (-90, 365), "unit": entry and entry.unit}
        spec = Input(label=feature, modality="clinical", **defaults | declared)
        needs = inputs.feature_needs(feature, self.catalogue) | inputs.tumour_needs(self.catalogue)
        record = read_record(self.files, read_patient(self.files, self.who), needs, self.catalogue)
        episode = Episode(History(Chart(record, self.catalogue), self.organ), self.side, self.day)
        found = inputs.value(feature, spec, Population(episode, Lesions()), None, [])
        self.notes = episode.notes
        return found

    def value(self, feature, **declared):
        """The value, None if there is none, or "refused: <why>"."""
        found = self.answer(feature, **declared)
        return found.value if isinstance(found, Feature) else found and f"refused: {found.reason}"
