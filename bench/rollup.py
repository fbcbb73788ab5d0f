"""The whole `admin -rollup` process, beside the SQL that one would write by hand and a bare scan."""

import re
import threading
from contextlib import suppress
from pathlib import Path

from auditroll.demo.sample import audit_rows
from bench.rig import SUMS, client, client_peak_mb, load_day, medians, new_site, report, seconds, settle
from tests.site import HOUR, M, at, detail, hourly, nov


def by_hand(day):
    return f"""CREATE TABLE baseline{day + 1000} (LIKE {detail(day)} INCLUDING ALL);
        INSERT INTO baseline{day + 1000} SELECT timeinterval - (timeinterval - {at(day)}) % {HOUR},
            hostname, tier, topic, cluster, {SUMS} FROM {detail(day)} GROUP BY 1, 2, 3, 4, 5"""


def undo(site, days):
    for day in days:
        site.sql(f"DROP TABLE {hourly(day)}")
        site.reattach(day)
        triggers = site.sql(f"SELECT tgname FROM pg_trigger WHERE tgrelid = '{detail(day)}'::regclass")
        site.sql(";".join(f'DROP TRIGGER "{name}" ON {detail(day)}' for (name,) in triggers))


def race(site, name, days, baseline=by_hand, floor="count(c600)", rounds=5, at_least=None):
    arguments = f"admin -rollup -date {nov(days[0])} -n {len(days)}"
    ours, theirs, scan = medians(
        (lambda: client(site, arguments), lambda: undo(site, days)),
        (
            lambda: [site.sql(baseline(day)) for day in days],
            lambda: [site.sql(f"DROP TABLE baseline{day + 1000}") for day in days],
        ),
        (lambda: [site.sql(f"SELECT {floor} FROM {detail(day)}") for day in days], None),
        rounds=rounds,
    )
    beside = f"ours {ours:.2f} s, baseline {theirs:.2f} s, floor {scan:.2f} s"
    report(f"{name}: baseline / ours", theirs / ours, "x", at_least=at_least, beside=beside)


def usual_day():
    with new_site() as site:
        race(site, f"{load_day(site, 17, series=2000):,} rows, 48,000 groups", [17], at_least=2.5)
        for column in ("timeinterval", "hostname", "tier", "topic", "cluster"):
            site.sql(f"CREATE INDEX ON {detail(17)} ({column})")
        race(site, "the same with Conduit's five indexes", [17])
        report("client's peak memory", client_peak_mb(site, f"admin -rollup -date {nov(17)}"), "MB", under=150)


def other_shapes():
    with new_site() as site:
        race(site, f"a small day, {load_day(site, 16, series=20):,} rows", [16])
        rows = load_day(site, 17, series=50_000, minutes=36, step=40 * 60_000)
        race(site, f"few share a group: {rows:,} rows, 1,200,000 groups", [17], rounds=3)
        report("client's peak memory", client_peak_mb(site, f"admin -rollup -date {nov(17)}"), "MB", under=150)


def backlog():
    with new_site() as site:
        days = list(range(-350, 15))
        site.admin("-create", days[0], 365)
        for day in days:
            site.sql(f"INSERT INTO {detail(day)} {audit_rows(at(day), 1440, 20)}")
        settle(site)
        race(site, "365 days of 28,800 rows", days, rounds=3)
        report("the same by `service --once`", seconds(lambda: client(site, "service --once")), "s")


STARTS, ENDS = (f"to_timestamp({at(day) // 1000})" for day in (17, 18))
HITS = {
    "one row a minute per page": (
        f"ALTER TABLE {M} ADD PRIMARY KEY (at, site, path, status)",
        f"{STARTS} + n / 2000 * interval '1 min', n % 2000 FROM generate_series(0, 2879999) n",
    ),
    "one row a request": (
        f"CREATE INDEX ON {M} (at)",
        f"{STARTS} + n * interval '28.8 ms', abs(hashint4(n) % 2000) FROM generate_series(0, 2999999) n",
    ),
}


def web_hits():
    def baseline(day):
        return f"""CREATE TABLE baseline{day + 1000} (LIKE {detail(day)} INCLUDING ALL);
            INSERT INTO baseline{day + 1000} SELECT date_bin('1 hour', at, {STARTS}), site, path, status, sum(hits),
                sum(bytes), max(slowest), sum(ms * hits) / sum(hits) FROM {detail(day)} GROUP BY 1, 2, 3, 4"""

    for name, (index, times_and_pages) in HITS.items():
        with new_site(kind=None) as site:
            site.sql(
                f"""CREATE TABLE {M} (at timestamptz NOT NULL, site text NOT NULL, path text NOT NULL, status smallint,
                        hits integer, bytes bigint, slowest integer, ms double precision) PARTITION BY RANGE (at);
                    {index}"""
            )
            roles = {"rollup.dimensions": "site, path, status", "rollup.time.column": "at"}
            site.set(roles | {"rollup.measures": "hits:sum, bytes:sum, slowest:max, ms:avg(hits)"})
            site.admin("-create", 17)
            rows = site.sql(
                f"""INSERT INTO {M} SELECT at, 'www' || page % 4 || '.example.com', '/products/' || page / 4 % 250,
                        200 + page / 1000 * 204, 1 + h % 3, h % 50000, h % 900, h % 4000 / 10.0
                    FROM (SELECT {times_and_pages}) grid (at, page), abs(hashtext(at::text || page)::bigint) h"""
            )
            settle(site)
            attach = f"ALTER TABLE {M} ATTACH PARTITION {detail(17)} FOR VALUES FROM ({STARTS}) TO ({ENDS})"
            site.reattach = lambda day, site=site, attach=attach: site.sql(attach)
            race(site, f"{rows:,} web hits, {name}", [17], baseline, "count(ms)", at_least=2.5)


def tenfold():
    with new_site(max_wal_size="8GB") as site:
        rows = load_day(site, 17, series=20_000)
        race(site, f"{rows:,} rows, 480,000 groups", [17], rounds=1)
        for setting in (512, 64):
            site.set({"rollup.memory.mb": setting})
            peaks, done = [0], threading.Event()
            watcher = threading.Thread(target=_watch_server, args=[site, peaks, done])
            watcher.start()
            peak = client_peak_mb(site, f"admin -rollup -date {nov(17)}")
            done.set()
            watcher.join()
            report("client's peak memory", peak, "MB", under=150)
            report(f"server's private memory with rollup.memory.mb={setting}", max(peaks), "MB", under=setting + 64)
            undo(site, [17])


def _watch_server(site, peaks, done):
    connection = site.connect()
    while not done.wait(0.05):
        total = 0
        for (pid,) in connection.execute("SELECT pid FROM pg_stat_activity WHERE application_name = 'auditroll'"):
            with suppress(OSError, TypeError):
                total += int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
        peaks.append(total)
