import csv
import json
import random
import subprocess
from contextlib import suppress

import pytest

from tests.deliveries.conftest import FIELDS, KNOWN, ORDERS, POSITIVE, Desk, entity
from tests.site import M, at, eventually

LAX = {"thresholdAbsolute": 99}


def counts(receipt):
    return receipt["status"], receipt["rows_read"], receipt["rows_loaded"], receipt["rows_skipped"]


@pytest.mark.parametrize(
    "saved",
    [ORDERS, ("Orders\n\n" + ORDERS.replace("id,", " ID ,") + ",,,,\n").replace("\n", "\r\n").encode("utf-8-sig")],
)
def test_the_worked_case(sales, saved):
    receipt = sales.deliver(saved)
    assert (counts(receipt), receipt["violations"]) == (
        ("accepted", 5, 3, 2),
        {"amount_positive": 2, "known_currency": 1},
    )
    assert sales.sql("SELECT id, placed::text, amount::text, note FROM orders ORDER BY 1") == [
        (1, "2024-02-01", "10.500", "first"),
        (3, "2024-02-03", "7.000", "Bern, two\nlines"),
        (5, "2024-03-13", "1200.125", "=2+2"),
    ]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (
            "6,01-01-2024,EUR,-2,",
            "line 3: this does not hold: amount > 0. amount_positive has 3 violations, and allows 2",
        ),
        ("6,30-02-2024,EUR,2,", "line 8: placed is '30-02-2024', not a date as dd-mm-yyyy"),
        ("1,01-01-2024,EUR,2,", "line 8: the key (id)"),
        (",01-01-2024,EUR,2,", "line 8: the key (id)"),
        ('6,01-01-2024,EUR,2,"open\n7,01-01-2024,EUR,2,', "line 8: a quote is never closed"),
    ],
)
def test_a_refused_delivery_stores_only_its_record(sales, extra, message):
    assert f"f.csv: {message}" in sales.deliver(ORDERS + extra, status=1)["message"]
    assert (sales.ids(), sales.sql("SELECT status, rows_loaded FROM auditroll.deliveries")) == ([], [("refused", 0)])


def test_a_missing_file_and_a_failing_insert_are_refusals_too(sales):
    assert "No such file" in sales.site.run("deliver sales absent.csv", status=1).stderr
    sales.sql("ALTER TABLE orders ADD CONSTRAINT small CHECK (id < 5)")
    assert "small" in sales.deliver(ORDERS, status=1)["message"]
    assert (sales.ids(), sales.value("SELECT count(*) FROM auditroll.deliveries")) == ([], 2)


def test_a_repeat_loads_nothing_and_a_dry_run_stores_nothing(sales):
    assert counts(sales.deliver(ORDERS, "--dry-run")) == ("accepted", 5, 3, 2)
    assert (sales.ids(), sales.sql("TABLE auditroll.deliveries")) == ([], [])
    first, again = sales.deliver(ORDERS), sales.deliver(ORDERS)
    assert (again["repeat_of"], counts(again)) == (first["delivery_id"], ("accepted", 0, 0, 0))
    assert sales.deliver(ORDERS + "\n", status=1)["violations"]["orders.key"] == 3


def test_rejects_keep_the_line_the_text_and_every_reason(sales, monkeypatch):
    monkeypatch.setattr("auditroll.deliveries.rejects.SAMPLES_PER_ENTITY", 1)
    path = sales.site.folder / "rejects.csv"
    sales.deliver(
        ORDERS.replace(",7,", ",-7,").replace("4,29-02-2024,EUR,0", "-4,29-02-2024,EUR,0").replace("-1,", "1,"),
        f"--rejects {path}",
    )
    assert list(csv.reader(path.open(newline="")))[1:] == [
        ["orders", "4", "amount_positive; known_currency", '3,03-02-2024,CHF,-7,"Bern, two\nlines"'],
        ["orders", "6", "amount_positive", "'-4,29-02-2024,EUR,0,"],
    ]
    assert sales.sql("SELECT line, reasons FROM auditroll.rejects") == [(4, ["amount_positive", "known_currency"])]


@pytest.mark.parametrize(
    ("constraint", "violations", "kept"),
    [
        ({"kind": "mandatory", "field": "NOTE"}, 1, [1, 2, 3, 5]),
        ({"kind": "value", "check": "coalesce(note, '') LIKE '%r%'"}, 1, [1, 2, 3, 4]),
        ({"kind": "record", "check": "amount > id"}, 2, [1, 3, 5]),
        ({"kind": "key", "fields": ["currency"]}, 2, [1, 2, 3]),
        ({"kind": "set", "check": "sum(amount) < 100"}, 1, [1, 2, 3, 4, 5]),
        ({"kind": "set", "check": "(SELECT count(*) FROM orders) = 5"}, None, [1, 2, 3, 4, 5]),
        ({"kind": "parent", "fields": ["currency"], "references": "currencies(code)"}, 2, [1, 4, 5]),
        (
            {"kind": "child", "fields": "currency", "references": {"table": "currencies", "fields": ["code"]}},
            2,
            [1, 4, 5],
        ),
    ],
)
def test_each_kind_of_constraint(sales, constraint, violations, kept):
    sales.sql("CREATE TABLE currencies AS SELECT 'EUR' AS code")
    sales.apply(entity("orders", FIELDS, ["id"], [{"name": "c"} | LAX | constraint]))
    assert (sales.deliver(ORDERS)["violations"].get("c"), sales.ids()) == (violations, kept)


def test_set_null_keeps_the_row(sales):
    nulling = LAX | {"constraintViolationActionCode": "set_null"}
    sales.apply(entity("orders", FIELDS, ["id"], [POSITIVE | nulling, {"name": "orders.placed.datatype"} | nulling]))
    assert counts(sales.deliver(ORDERS.replace("13-03", "13-13"))) == ("accepted", 5, 5, 0)
    assert sales.sql("SELECT count(amount), count(placed) FROM orders") == [(3, 4)]


@pytest.mark.parametrize(("level", "checked"), [("none", ""), ("mandatory", "m"), ("default", "dm"), ("all", "adm")])
def test_each_level_includes_those_before_and_storage_is_always_checked(sales, level, checked):
    sales.sql("ALTER TABLE orders ALTER note SET NOT NULL")
    sales.apply(
        entity("orders", FIELDS, [], [POSITIVE | {"name": n[0], "level": n} for n in ("mandatory", "default", "all")])
    )
    assert sorted(sales.deliver(ORDERS, f"--validate {level}", status=1)["violations"]) == [
        *checked,
        "orders.note.mandatory",
    ]


def test_skips_cascade(desk):
    desk.sql(
        """CREATE TABLE buyers (id int PRIMARY KEY, age int); INSERT INTO buyers VALUES (9, 50);
           CREATE TABLE orders (id int PRIMARY KEY, buyer int REFERENCES buyers);
           CREATE TABLE items (id int, "order" int REFERENCES orders)"""
    )

    def child_of(parent, field):
        return [{"name": f"has_{field}", "kind": "parent", "fields": [field], "references": parent}]

    desk.apply(
        entity("items", {"id": "Integer", "order": "Integer"}, [], child_of("orders", "order")),
        entity("orders", {"id": "Integer", "buyer": "Integer"}, ["id"], child_of("buyers", "buyer")),
        entity(
            "buyers",
            {"id": "Integer", "age": "Integer"},
            ["id"],
            [{"name": "adult", "kind": "value", "check": "age > 17"} | LAX],
        ),
    )
    receipt = desk.deliver(
        buyers="id,age\n1,30\n2,5", orders="id,buyer\n1,1\n2,2\n3,9\n4,", items="id,order\n1,1\n2,2\n3,2"
    )
    assert (counts(receipt), receipt["rows_cascaded"], receipt["violations"]) == (
        ("accepted", 9, 5, 4),
        3,
        {"adult": 1},
    )
    assert [desk.ids(table) for table in ("buyers", "orders", "items")] == [[1, 9], [1, 3, 4], [1]]
    assert desk.value("SELECT reasons FROM auditroll.rejects WHERE entity = 'orders'") == ["has_buyer (cascade)"]


def test_agreements_override_and_settings_travel(sales):
    run, too_many = sales.site.run, ORDERS + "6,01-01-2024,EUR,-2,"
    run("constraints set sales amount_positive --threshold 3 --agreement Acme")
    sales.deliver(too_many, "--dry-run", status=1)
    assert sales.deliver(too_many, "--dry-run --agreement acme")["rows_skipped"] == 3
    exported = json.loads(run("constraints export sales --agreement acme").stdout)
    assert exported == [
        {"name": "amount_positive", "thresholdAbsolute": 3, "constraintViolationActionCode": "SKIP_ROW"}
    ]
    run("constraints reset sales --agreement acme")
    sales.deliver(too_many, "--dry-run --agreement acme", status=1)
    before = run("constraints export sales").stdout
    for wrong in (
        {"thresholdAbsolute": "3"},
        {"thresholdAbsolute": 1.5},
        {"constraintViolationActionCode": 1},
        {"constraintViolationActionCode": "KEEP"},
        {"name": "x"},
    ):
        run("constraints import sales", [sales.write("s.json", [*exported, {"name": "orders.key"} | wrong])], status=2)
        assert run("constraints export sales").stdout == before
    run("constraints import sales", [sales.write("s.json", exported)])
    sales.deliver(too_many, "--dry-run")
    run("constraints import sales", [sales.write("s.json", before)])
    sales.deliver(too_many, "--dry-run", status=1)
    assert "known_currency" in run("constraints list sales").stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "absent"}, "no table absent"),
        ({"fields": [{"name": "colour", "data_type": "String"}], "key": []}, "no column colour"),
        ({"fields": [{"name": "id", "data_type": "Float"}]}, "fields[0].data_type"),
        ({"fields": [{"name": "id", "data_type": "String"}]}, "does not fit id"),
        ({"fields": [{"name": "note", "data_type": "String"}], "key": []}, "id may not be NULL"),
        ({"key": ["code"]}, "no field code"),
        ({"history": True}, "acm_start_dt"),
        ({"validations": [POSITIVE | {"check": "price > 0"}]}, 'amount_positive: column "price"'),
        ({"validations": [KNOWN | {"values": []}]}, "needs values"),
        (
            {"validations": [{"name": "orders.id.datatype", "constraintViolationActionCode": "KEEP"}]},
            "KEEP does not fit",
        ),
    ],
)
def test_a_wrong_model_is_refused(sales, change, message):
    assert message in sales.apply(entity("orders", FIELDS, ["id"]) | change, status=2).stderr


@pytest.fixture
def prices(desk):
    desk.sql("CREATE TABLE prices (id int, price numeric, acm_start_dt date, acm_end_date date, acm_agreement text)")
    desk.apply(
        entity(
            "prices",
            {"id": "Integer", "price": "Amount"},
            ["id"],
            [{"name": "prices.price.datatype"} | LAX],
            history=True,
        )
    )
    return desk


def timeline(desk, agreement="default"):
    days = "extract(day FROM acm_start_dt)::int, extract(day FROM acm_end_date)::int"
    return desk.sql(f"SELECT id, price::int, {days} FROM prices WHERE acm_agreement = '{agreement}' ORDER BY 1, 3")


def test_history(prices):
    prices.deliver("id,price\n1,1", "--snapshot-date 2024-01-09 --agreement other")
    prices.deliver("id,price\n1,1\n2,2\n3,3\n4,4\n5,", "--snapshot-date 2024-01-01")
    prices.deliver("id,price\n1,1.0\n2,20\n4,oops\n5,\n6,6", "--snapshot-date 02-01-2024")
    expected = [
        (1, 1, 1, None),
        (2, 2, 1, 2),
        (2, 20, 2, None),
        (3, 3, 1, 2),
        (4, 4, 1, None),
        (5, None, 1, None),
        (6, 6, 2, None),
    ]
    assert (timeline(prices), timeline(prices, "other")) == (expected, [(1, 1, 9, None)])
    assert "must be later" in prices.deliver("id,price\n1,9", "--snapshot-date 2024-01-02", status=1)["message"]
    prices.sql("ALTER TABLE prices DROP acm_agreement")
    assert "acm_agreement" in prices.deliver("id,price\n1,9", "--snapshot-date 2024-01-20", status=1)["message"]


def test_deliveries_at_once_keep_the_timeline_in_order(prices):
    gate = prices.site.connect()
    gate.execute("BEGIN; LOCK TABLE prices")
    files = {day: prices.write(f"{day}.csv", f"id,price\n1,{day}") for day in (3, 1, 4, 2)}
    processes = {
        day: prices.site.spawn(f"deliver sales {file} --snapshot-date 2024-01-0{day}") for day, file in files.items()
    }
    eventually(lambda: prices.value("SELECT count(*) FROM pg_locks WHERE NOT granted") == 4)
    gate.execute("COMMIT")
    accepted = sorted(day for day, process in processes.items() if process.wait() == 0)
    assert accepted[-1] == 4
    assert timeline(prices) == [(1, day, day, ends) for day, ends in zip(accepted, [*accepted[1:], None], strict=True)]


def test_a_killed_delivery_has_stored_everything_or_nothing(sales):
    chance = random.Random(7)
    file = sales.write(
        "big.csv", "id,placed,currency,amount,note\n" + "".join(f"{n},01-02-2024,EUR,1,x\n" for n in range(50_000))
    )
    connected = (
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'auditroll' AND datname = current_database()"
    )
    for _ in range(8):
        process = sales.site.spawn(f"deliver sales {file}")
        eventually(lambda process=process: sales.value(connected) or process.poll() is not None)
        with suppress(subprocess.TimeoutExpired):
            process.wait(chance.random() * 0.25)
        process.kill()
        eventually(lambda: not sales.value(connected))
        state = sales.sql(
            "SELECT (SELECT count(*) FROM orders), coalesce(sum(rows_loaded), 0) FROM auditroll.deliveries"
        )
        assert state in ([(0, 0)], [(50_000, 50_000)])
    assert sales.site.spawn(f"deliver sales {file}").wait() == 0
    assert len(sales.ids()) == 50_000


def test_into_a_rolled_up_master(loaded):
    loaded.sql(f"DELETE FROM {M} WHERE timeinterval = {at(17, 4)}")
    loaded.service()
    desk, sent = Desk(loaded), loaded.sent()
    fields = {
        "timeinterval": "Integer",
        **dict.fromkeys(["hostname", "tier", "topic", "cluster"], "String"),
        "sent": "Integer",
    }
    audit = entity(M, fields, list(fields)[:5], [{"name": f"{M}.key"} | LAX])
    assert "cannot keep history" in desk.apply(audit | {"history": True}, status=2).stderr
    desk.apply(audit)
    new, stored = [at(17, 3, 7), at(17, 4), at(21, 3, 7), at(40)], [at(17, 3), at(17, 3, 10), at(21, 3)]
    receipt = desk.deliver(
        "\n".join([",".join(fields), *(f"{millis},h1,agent,clicks,dc1,5" for millis in new + stored)])
    )
    assert (counts(receipt), loaded.sent()) == (("accepted", 7, 4, 3), sent + 20)
