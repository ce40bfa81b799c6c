"""Scoring files and tables, with no service."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.common import IdSystem, MaybeConfig, Models, OutlineWith, open_shelf, plain
from gateway.errors import UsageError

_NAMED = 40


def score(
    model: Annotated[str, typer.Option(metavar="NAME")],
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False)],
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="[DICOM_PATH]...", exists=True)
    ] = None,
    fhir: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="BUNDLE", exists=True, help="A bundle, NDJSON file or folder. Repeatable."
        ),
    ] = None,
    organ: Annotated[
        str | None, typer.Option(help="Which tumour to score, if the model takes several organs.")
    ] = None,
    route: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Choose the series by this route's rules in --config."),
    ] = None,
    outline_with: OutlineWith = None,
    patient_id_system: IdSystem = None,
    config: MaybeConfig = None,
    models: Models = None,
) -> None:
    """Score one patient's files. Exits 0 when scored, 3 when held or not scored."""
    import warnings

    from gateway import offline

    if not paths and not fhir:
        raise UsageError("give DICOM files, --fhir, or both")
    warnings.simplefilter("ignore")
    shelf = open_shelf(config, models)
    scorer, settings = shelf.model(model), shelf.site.settings if shelf.site else None
    if organ and organ not in (organs := scorer.manifest.anchor.organs):
        raise UsageError(f"--organ: {model} takes {', '.join(organs)}")
    desk = offline.Desk.of(
        settings, patient_id_system, shelf.outliner(outline_with, scorer.manifest)
    )
    if route:
        if not (declared := settings.route(route) if settings else None):
            raise UsageError(f"--route needs a --config that has a route named {route}")
        desk = replace(desk, series_rules=declared.series)
    # An earlier run's files would pass for this patient's.
    offline.clear(out)
    edition, files = offline.score_files(
        scorer, shelf.runtime, desk, paths or [], fhir or [], organ
    )
    out.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (out / name).write_bytes(content)
    for heading, words in (("Status", edition.status), *edition.statements()):
        typer.echo(plain(f"{heading}: {words}"))


def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    table: Annotated[Path, typer.Argument(metavar="TABLE", exists=True, dir_okay=False)],
    out: Annotated[Path, typer.Option(metavar="FILE", dir_okay=False)],
    explain: Annotated[
        bool, typer.Option("--explain", help="Add each feature's contribution.")
    ] = False,
    config: MaybeConfig = None,
    models: Models = None,
) -> None:
    """Score a table with a patient_id column and a column for each input."""
    from gateway import predicting

    if out.resolve() == table.resolve():
        raise UsageError("--out would overwrite the table")
    shelf = open_shelf(config, models)
    # The rows make no cycles, and searching them for some is slow on a large table.
    gc.disable()
    try:
        predicted = predicting.predict(shelf.model(model), shelf.runtime, table, explain)
    finally:
        gc.enable()
    out.write_text(predicted.csv, "utf-8", newline="")
    if unused := predicted.unused_columns:
        named = ", ".join(unused[:_NAMED]) + f" and {len(unused) - _NAMED} more" * (
            len(unused) > _NAMED
        )
        typer.echo(plain(f"Not inputs of {model}, so not used: {named}"), err=True)
    typer.echo(f"{predicted.scored} scored, {predicted.not_scored} not scored; see {out}", err=True)
    raise typer.Exit(0 if predicted.scored else 3)
