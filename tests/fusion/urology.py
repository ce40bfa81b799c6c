"""One man's record with each of three cancers."""

import json

from gateway.demo import records
from gateway.demo.records import condition, observation, procedure, quantity, report

SURGERY, REPORTED = "2020-04-15", "2020-04-20"
MAN = records.patient("P1", "male", "1955-01-15")


def specimen(text, day=REPORTED, name="report"):
    return report("P1", name, day, text)


KIDNEY = [
    condition("P1", "rcc", "C64.1", "2020-03-01"),
    procedure("P1", "surgery", "116033007", SURGERY),
    observation("P1", "hb", "718-7", "2020-03-05", quantity(11.2, "g/dL")),
    specimen(
        "Right kidney, nephrectomy\nHistologic type: Clear cell renal cell "
        "carcinoma\nGrade: G3\npT3a pN0"
    ),
]
TRANSURETHRAL = [
    condition("P1", "cancer", "C67.9", "2020-03-01"),
    procedure("P1", "turbt", "386792000", "2020-03-02"),
    specimen(
        "Bladder, transurethral resection\nHistologic type: Urothelial carcinoma\npT2",
        "2020-03-05",
        "first",
    ),
]
BLADDER = [
    *TRANSURETHRAL,
    procedure("P1", "surgery", "63016009", SURGERY),
    specimen(
        "Bladder, radical cystectomy\nHistologic type: Urothelial carcinoma\nGrade: High grade\n"
        "Lymphovascular invasion: Present\npT3b pN1"
    ),
]
PROSTATE = [
    condition("P1", "cancer", "C61", "2020-03-01"),
    procedure("P1", "surgery", "26294005", SURGERY),
    observation("P1", "psa", "2857-1", "2020-03-05", quantity(12, "ng/mL")),
    specimen(
        "Prostate, radical prostatectomy\nHistologic type: Acinar "
        "adenocarcinoma\nPrimary pattern: 4\n"
        "Secondary pattern: 3\nMargins: Positive\npT3a pN0"
    ),
]


def risk(result):
    return next(p.probability for p in result.findings[0].predictions if p.months == 60)


def used(result):
    return {each.name: each.value for each in result.basis.used}


def reworded(resources, old, new):
    return json.loads(json.dumps(resources).replace(old, new))
