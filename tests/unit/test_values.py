"""One feature's value, from records as EHRs really hold them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.demo.records import (
    LOINC,
    SNOMED,
    concept,
    condition,
    observation,
    procedure,
    quantity,
)
from gateway.errors import UsageError
from gateway.fhir.dates import When
from gateway.fhir.derivations import ckd_epi_2021
from gateway.fhir.elements import Observation

RCC = condition("P1", "rcc", "C64.1", "2020-03-01")


def lab(code, value, unit, day="2020-03-05", name="lab", **more):
    return observation("P1", name, code, day, quantity(value, unit), **more)


def hb(value, day="2020-03-05", name="hb", **more):
    return lab("718-7", value, "g/dL", day, name, **more)


def valued(code, name="x", day="2020-03-05", **value):
    resource = observation("P1", name, code, day, "")
    del resource["valueCodeableConcept"]
    return resource | value


@pytest.mark.parametrize(
    ("feature", "code", "value", "unit", "expected"),
    [
        ("haemoglobin", "718-7", 132, "g/L", 13.2),
        ("haemoglobin", "718-7", 13.2, "g/dl", 13.2),
        ("haemoglobin", "59260-0", 8.2, "mmol/L", 13.21),
        ("platelets", "777-3", 262, "G/l", 262),
        ("platelets", "26515-7", 262, "x10^9/L", 262),
        ("platelets", "777-3", 262, "10^3/\N{MICRO SIGN}L", 262),
        ("platelets", "777-3", 262000, "/uL", 262),
        ("creatinine", "14682-9", 88.4, "\N{GREEK SMALL LETTER MU}mol/L", 1.0),
        ("egfr", "33914-3", 77, "mL/min", 77),
        ("egfr", "62238-1", 77, "ml/min/1.73 m\N{SUPERSCRIPT TWO}", 77),
        ("calcium", "2000-8", 2.5, "mmol/L", 10.02),
        ("weight", "29463-7", 155, "[lb_av]", 70.31),
        ("psa", "2857-1", 4.2, "ug/L", 4.2),
    ],
)
def test_another_code_or_unit_gives_the_same_value(chart, feature, code, value, unit, expected):
    assert chart(lab(code, value, unit)).value(feature) == pytest.approx(expected, abs=0.01)


def test_a_unit_with_no_code_is_read(chart):
    resource = observation("P1", "hb", "718-7", "2020-03-05", {"value": 132, "unit": "g/L"})
    assert chart(resource).value("haemoglobin") == 13.2


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (quantity(13.2, "G/L"), "unit of 13.2 G/L"),
        ({"value": 13.2}, "unit of 13.2 is missing"),
        ({"value": 13.2, "unit": "g/L", "code": "g/dL"}, "contradictory"),
        (quantity(132, "g/dL"), "132 g/dL is implausible"),
        (quantity(20, "g/dL") | {"comparator": ">"}, "is a bound"),
        (quantity("13,2", "g/dL"), "valueQuantity is malformed"),
    ],
)
def test_an_unusable_value_is_named_and_no_older_one_stands_in(chart, value, why):
    newest = observation("P1", "new", "718-7", "2020-03-08", value)
    answer = chart(hb(9.0), newest).value("haemoglobin")
    assert answer.startswith("refused") and why in answer and "Observation/P1-new" in answer


def test_a_malformed_date_keeps_an_older_value_from_standing_in(chart):
    answer = chart(hb(9.0), hb(14, "08/03/2020", "new")).value("haemoglobin")
    assert "effectiveDateTime is malformed (Observation/P1-new)" in answer


def test_a_malformed_entry_leaves_the_others_usable(chart):
    broken = lab("777-3", 250, "10*3/uL") | {"referenceRange": "150-400"}
    reader = chart(broken, hb(13.2))
    assert reader.value("haemoglobin") == 13.2
    assert "referenceRange is malformed" in reader.value("platelets")


@pytest.mark.parametrize(
    "change",
    [
        {"status": "entered-in-error"},
        {"status": "cancelled"},
        {"valueQuantity": None, "dataAbsentReason": {"text": "haemolysed"}},
    ],
)
def test_a_result_that_does_not_stand_is_passed_over(chart, change):
    assert chart(hb(13.2), hb(7, "2020-03-08", "new") | change).value("haemoglobin") == 13.2


def test_the_reference_range_is_converted_with_the_value(chart):
    bounds = [{"low": quantity(115, "g/L"), "high": {"value": 160}}]
    found = chart(lab("718-7", 118, "g/L", referenceRange=bounds)).answer("haemoglobin")
    assert (found.value, found.low, found.high) == (11.8, 11.5, 16.0)


def test_the_newest_wins_in_any_order_and_across_time_zones(chart):
    values = [
        hb(10, "2020-03-06T01:00:00+09:00", "a"),
        hb(11, "2020-03-05T20:00:00-05:00", "b"),
        hb(12, "2020-03-05T23:00:00Z", "c"),
    ]
    assert chart(*values).value("haemoglobin") == chart(*values[::-1]).value("haemoglobin") == 11


def test_values_that_cannot_be_ordered_are_refused(chart):
    assert "says 9.0" in chart(hb(9, name="a"), hb(14, name="b")).value("haemoglobin")
    assert chart(hb(9, name="a"), hb(9, name="b")).value("haemoglobin") == 9


def test_a_partial_date_counts_only_if_all_of_it_is_in_the_window(chart):
    assert chart(hb(13, "2020-02")).value("haemoglobin") == 13
    reader = chart(hb(13, "2019"))
    assert reader.value("haemoglobin") is None
    assert "too vague" in reader.notes[0]
    assert chart(hb(13, "2019-12-10")).value("haemoglobin") is None


def test_preoperative_values_stop_at_treatment_by_the_sites_clock(chart):
    resources = (
        RCC,
        procedure("P1", "op", "116033007", "2020-04-01"),
        hb(13, "2020-03-30", "before"),
        hb(9, "2020-03-31T23:30:00Z", "night"),
        hb(8, "2020-04-02", "after"),
    )
    assert chart(*resources).value("haemoglobin", preoperative=True) == 9
    assert chart(*resources, timezone="Europe/Rome").value("haemoglobin", preoperative=True) == 13


def test_a_value_inside_a_panel_is_found(chart):
    parts = [{"code": concept(LOINC, "718-7"), "valueQuantity": quantity(12.5, "g/dL")}]
    assert chart(valued("58410-2", component=parts)).value("haemoglobin") == 12.5


def test_a_site_adds_its_own_code_and_unit(chart):
    local = lab("HGB", 1320, "dg/L") | {"code": concept("urn:lab", "HGB")}
    assert chart(local).value("haemoglobin") is None
    site = {"codes": {"haemoglobin": "urn:lab|HGB"}, "units": {"haemoglobin": {"dg/L": 0.01}}}
    assert chart(local, **site).value("haemoglobin") == 13.2
    with pytest.raises(UsageError, match=r"ehr\.codes\.hemoglobin"):
        chart(codes={"hemoglobin": "urn:lab|HGB"})


@pytest.mark.parametrize(
    ("creatinine", "age", "female", "expected"),
    [
        (1.3, 62, False, 62.11),
        (1.0, 70, True, 60.61),
        (0.6, 45, True, 112.73),
        (0.7, 50, False, 112.25),
    ],
)
def test_ckd_epi_2021_matches_worked_examples(creatinine, age, female, expected):
    assert ckd_epi_2021(creatinine, age, female) == pytest.approx(expected, abs=0.005)


def test_egfr_is_derived_unless_a_usable_one_is_reported(chart):
    creatinine = lab("2160-0", 1.0, "mg/dL", name="creatinine")
    reported = lab("98979-8", 58, "mL/min")
    bounded = observation(
        "P1", "b", "98979-8", "2020-03-05", quantity(60, "mL/min") | {"comparator": ">"}
    )
    assert chart(creatinine).value("egfr") == 60.61
    assert chart(creatinine, reported).value("egfr") == 58
    assert chart(creatinine, bounded).value("egfr") == 60.61
    assert "is a bound" in chart(bounded).value("egfr")


def test_bmi_takes_an_old_adult_height_but_not_a_childs(chart):
    weight = lab("29463-7", 81, "kg", name="weight")
    assert chart(weight, lab("8302-2", 1.8, "m", "2011-01-01")).value("bmi") == 25
    assert chart(weight, lab("8302-2", 120, "cm", "1958-01-01")).value("bmi") is None


@pytest.mark.parametrize(
    ("resource", "expected"),
    [
        (valued("89247-1", valueInteger=0), 0),
        (valued("89247-1", valueCodeableConcept=concept(SNOMED, "422894000")), 2),
        (valued("89247-1", interpretation=[concept(LOINC, "LA9623-5")]), 1),
        (valued("89243-0", valueInteger=90), 0),
        (valued("89243-0", valueInteger=70), 1),
        (valued("89243-0", valueCodeableConcept=concept(LOINC, "LA29181-7")), 3),
        (valued("89243-0", valueInteger=75), None),
    ],
)
def test_performance_status(chart, resource, expected):
    assert chart(resource).value("ecog") == expected


@pytest.mark.parametrize(
    "resource",
    [
        valued("21899-0", valueCodeableConcept=concept(SNOMED, "1229860005")),
        valued("21899-0", valueString="pT3a"),
        valued("21899-0", valueString="PT3A"),
        valued("21899-0", valueString="3a"),
        valued("21899-0", valueString="pT3aN0M0"),
        valued("21899-0", valueCodeableConcept=concept("http://cancerstaging.org", "pT3a")),
        valued("21899-0", valueCodeableConcept=concept(SNOMED, "1229859000") | {"text": "pT3a"}),
        valued("x", valueString="pT3a") | {"code": concept(SNOMED, "384625004")},
        valued("21911-3", valueString="pT3a"),
    ],
)
def test_stage_is_found_however_it_is_written(chart, resource):
    assert chart(RCC, resource).value("pt") == "T3a"


@pytest.mark.parametrize(
    "value",
    [
        {"valueString": "cT3a"},
        {"valueString": "pT2-3"},
        {"valueString": "pT2 or pT3"},
        {"valueString": "see report"},
        {"valueCodeableConcept": concept(SNOMED, "1228959009") | {"text": "pT3a"}},
    ],
)
def test_an_ambiguous_stage_is_refused(chart, value):
    assert chart(RCC, valued("21899-0", **value)).value("pt").startswith("refused")


def test_a_clinical_stage_is_not_pathological(chart):
    reader = chart(RCC, valued("21911-3", valueString="T3a"))
    assert (reader.value("pt"), reader.value("ct")) == (None, "T3a")


def test_conditions_and_procedures_are_present_or_unknown(chart):
    reader = chart(
        condition("P1", "dm", "E11.9", "2001-01-01"),
        condition("P1", "ckd", "N18.3", "2019-01-01", "refuted"),
        condition("P1", "copd", "J44.9", "2023-01-01"),
        procedure("P1", "chemo", "367336001", "2019-05-01"),
    )
    found = [
        reader.value(name)
        for name in ("diabetes", "chronic_kidney_disease", "copd", "chemotherapy")
    ]
    assert found == ["present", None, None, "present"]


_json = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["coding", "code", "value", "text", "start", "low"]), inner
        )
    ),
    max_leaves=6,
)


# A resource of another type never gets this far.
_ELEMENTS = sorted({field.alias for field in Observation.model_fields.values()} - {"resourceType"})


@given(st.sampled_from(_ELEMENTS), _json)
def test_any_element_may_be_broken(element, value):
    salvaged = Observation.salvage(hb(13.2) | {element: value})
    assert set(salvaged.malformed) <= {element}
    assert element == "valueQuantity" or salvaged.value_quantity.value == 13.2


@given(st.dates(When.parse("1900").first, When.parse("2100").last))
def test_a_partial_date_spans_its_days(day):
    for text in (day.isoformat(), day.isoformat()[:7], day.isoformat()[:4]):
        when = When.parse(text)
        assert when.first <= day <= when.last
        assert when.first.isoformat().startswith(text) and when.last.isoformat().startswith(text)
