"""Users' text as SQL: every name and constant that we compose passes through here."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from psycopg import sql


@lru_cache(maxsize=4096)
def identifier(name: str) -> str:
    return sql.Identifier(name).as_string()


def identifiers(names: Iterable[str]) -> str:
    return ", ".join(map(identifier, names))


def literal(value: object) -> str:
    return sql.Literal(value).as_string()


class Name(NamedTuple):
    """A table. In an f-string it is quoted and qualified; `table` is for messages."""

    schema: str
    table: str

    def __str__(self) -> str:
        return f"{identifier(self.schema)}.{identifier(self.table)}"
