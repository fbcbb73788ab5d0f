"""The program `audit-client`. A command imports its libraries only when it runs, so that --help is quick."""

import gc
import os
import sys

import click

from auditroll.cli.admin import admin
from auditroll.cli.audit import audit
from auditroll.cli.common import failures_as_messages
from auditroll.cli.constraints import constraints
from auditroll.cli.control import control
from auditroll.cli.deliver import deliver
from auditroll.cli.demo import demo
from auditroll.cli.init import init
from auditroll.cli.model import model
from auditroll.cli.process import process
from auditroll.cli.reconcile import reconcile
from auditroll.cli.service import service
from auditroll.cli.status import status
from auditroll.cli.uninstall import uninstall
from auditroll.days import system_clock


class Program(click.Group):
    def invoke(self, context: click.Context) -> object:
        with failures_as_messages():
            return super().invoke(context)


@click.group(
    "audit-client",
    cls=Program,
    commands=[
        admin,
        audit,
        constraints,
        control,
        deliver,
        demo,
        init,
        model,
        process,
        reconcile,
        service,
        status,
        uninstall,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "obj": system_clock},
)
@click.version_option(package_name="auditroll")
def program() -> None:
    """Keeps audit data in PostgreSQL small, complete and provably right.

    Exit status: 0 all is well; 1 the work failed or a check found something; 2 wrong usage or configuration.
    """


def main() -> None:
    # Imports make many objects and no garbage; looking for it, then and at exit, is a tenth of a short command.
    gc.set_threshold(50_000)
    # Or pydantic reads every installed package's metadata to look for some.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        sys.exit(program(prog_name="audit-client"))
    finally:
        gc.freeze()
