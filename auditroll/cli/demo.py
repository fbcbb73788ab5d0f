from pathlib import Path
from typing import TYPE_CHECKING

import click

from auditroll.cli.common import prepare_for_throwaway_server, progress_bar
from auditroll.cli.output import print_table, size
from auditroll.days import Clock

if TYPE_CHECKING:
    from auditroll.demo.story import Snapshot


@click.command()
@click.option("--serve", is_flag=True, help="Keep it running, with the status page, and print the address.")
@click.pass_obj
def demo(clock: Clock, serve: bool) -> None:
    """Roll up a week of made-up audit rows on a throwaway PostgreSQL."""
    import asyncio
    import tempfile

    from auditroll.db.throwaway import throwaway_server
    from auditroll.demo import story

    prepare_for_throwaway_server()
    with throwaway_server({"fsync": "off"}) as server, tempfile.TemporaryDirectory() as conf:
        with progress_bar() as progress:
            outcome = asyncio.run(
                story.play(server.create_database("audit_db", "audit"), Path(conf), clock(), progress)
            )
        _tell(*outcome)
        if serve:
            asyncio.run(
                story.serve(Path(conf), clock, lambda url: click.echo(f"\nThe page is at {url}\nCtrl-C ends the demo."))
            )


def _tell(before: "Snapshot", after: "Snapshot", seconds: float) -> None:
    for title, snapshot in (("Before", before), (f"After one run of the service ({seconds:.1f} s)", after)):
        print_table([title, "Rows", "Size"], [[name, f"{rows:,}", size(n)] for name, rows, n in snapshot.tables], 1)
        click.echo()
    both = (before, after)
    print_table(
        ["Queries on the master", "Before", "After"],
        [
            ["Rows", *(f"{sum(rows for _, rows, _ in each.tables):,}" for each in both)],
            ["Size", *(size(sum(count for _, _, count in each.tables)) for each in both)],
            ["Time for totals by topic and tier", *(f"{each.query_seconds * 1000:.0f} ms" for each in both)],
            ["Messages sent", *(f"{sum(row[2] for row in each.totals):,}" for each in both)],
            [
                "Messages lost, by the control tier_loss",
                *(f"{sum(row.lost for row in each.losses):,}" for each in both),
            ],
        ],
        1,
    )
    if (before.totals, before.losses) != (after.totals, after.losses):
        raise click.ClickException("The totals differ.")
    click.echo(f"\nThe totals are equal: {len(after.totals[0]) - 2} sums in each of {len(after.totals)} groups.")
    for topic, cluster, lost in after.losses:
        click.echo(f"The control found the planted loss: {lost:,} {topic} messages of {cluster} never reached HDFS.")
    click.echo(f"The detail ({size(after.detached_bytes)}) is kept aside until you set retention.detached.days.")
