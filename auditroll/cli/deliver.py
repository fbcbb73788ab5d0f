from pathlib import Path

import click

from auditroll.cli.common import agreement_option, conf_option, json_option, progress_bar, with_deliveries
from auditroll.cli.output import print_table, printable
from auditroll.days import Clock, parse_moment


@click.command()
@click.argument("model")
@click.argument("files", metavar="[ENTITY=]FILE...", nargs=-1, required=True)
@agreement_option
@click.option("--snapshot-date", metavar="D", help="When these rows were true. For history, the default is now.")
@click.option(
    "--validate",
    "level",
    type=click.Choice(["none", "mandatory", "default", "all"], case_sensitive=False),
    default="default",
    help="Which constraints to check. What storage needs always is.",
)
@click.option(
    "--rejects", type=click.Path(dir_okay=False, path_type=Path), help="Write the rejected rows to this CSV file."
)
@click.option("--dry-run", is_flag=True, help="Do it all, then store nothing.")
@json_option
@conf_option
@click.pass_obj
def deliver(
    clock: Clock,
    model: str,
    files: tuple[str, ...],
    agreement: str,
    snapshot_date: str | None,
    level: str,
    rejects: Path | None,
    dry_run: bool,
    as_json: bool,
    conf: Path,
) -> None:
    """Load files whole, or not at all. Exits 1 if the delivery is refused."""
    import json

    import auditroll.files.arrow  # noqa: F401  A missing pyarrow is no fault of the delivery.
    from auditroll.deliveries import deliver as deliveries

    snapshot = None if snapshot_date is None else parse_moment(snapshot_date)
    request = deliveries.Request(model, list(files), clock(), agreement, snapshot, level, rejects, dry_run)
    with progress_bar() as progress:
        receipt = with_deliveries(conf, lambda store: deliveries.deliver(store, request, progress))
    if as_json:
        click.echo(json.dumps(vars(receipt)))
    else:
        title = "Dry run, would be" if dry_run else f"Delivery {receipt.delivery_id or ''}".rstrip()
        cascaded = f" ({receipt.rows_cascaded:,} by cascade)" * bool(receipt.rows_cascaded)
        click.echo(
            f"{title} {receipt.status}: {receipt.rows_read:,} read, {receipt.rows_loaded:,} loaded, "
            f"{receipt.rows_skipped:,} skipped{cascaded}."
        )
        if receipt.violations:
            print_table(["Constraint", "Violations"], [[name, f"{n:,}"] for name, n in receipt.violations.items()], 1)
    for line in (receipt.message or "").splitlines():
        click.echo(printable(line), err=as_json or receipt.status == "refused")
    raise SystemExit(int(receipt.status == "refused"))
