"""The metrics, as a real Prometheus scrapes them and as promtool judges them."""

import json
import re
import shutil
import subprocess
import urllib.error
import urllib.request
from urllib.parse import urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

from killcord.insight.metrics import MOST_NAMES
from redis_server import free_port
from rig import PATIENCE_S, ROOT, need, wait_for

HOSTILE = 'a"} 9\nkillcord_locked{agent="x\\\t\x1b[2J'
AGENT = f"""
    ask = connect()
    run = ask(op="begin")["run"]
    ask(op="done", id=ask(op="turn", model="m", run=run)["id"], tokens=70, usd=0.25)
    ask(op="done", id=ask(op="act", kind={HOSTILE!r}, run=run)["id"], result=[])
    ask(op="end", run=run)
"""

get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def promtool(rig, *args, **options):
    need(shutil.which("promtool"), "Prometheus is not installed")
    done = subprocess.run(["promtool", *args], cwd=rig.work, env=rig.env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def samples(rig, name):
    families = text_string_to_metric_families(rig.cli("export", "prometheus").stdout)
    return [sample for family in families for sample in family.samples if sample.name == name]


def test_prometheus_scrapes_an_agent_and_alerts_on_its_lock(rig):
    need(shutil.which("prometheus"), "Prometheus is not installed")
    rig.run(AGENT)
    exporter = rig.spawn("export", "prometheus", "--port", 0, stdout=subprocess.PIPE, text=True)
    target, token = re.search(r"http://(\S+)/metrics .* in (.+)", exporter.stdout.readline()).groups()
    with pytest.raises(urllib.error.HTTPError, match="401"):
        get(f"http://{target}/metrics")

    scrape = {"job_name": "it", "authorization": {"credentials_file": token}, "static_configs": [{"targets": [target]}]}
    often = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    settings = {"global": often, "rule_files": ["rules.yml"], "scrape_configs": [scrape]}
    (rig.work / "prometheus.yml").write_text(json.dumps(settings))
    (rig.work / "rules.yml").write_text(rig.cli("export", "rules").stdout)
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    rig.processes.append(subprocess.Popen(["prometheus", *flags], cwd=rig.work, env=rig.env))

    def query(expression):
        try:
            reply = get(f"http://{address}/api/v1/query?{urlencode({'query': expression})}", timeout=PATIENCE_S)
        except OSError:
            return []
        return json.load(reply)["data"]["result"]

    (action,) = wait_for(lambda: query('killcord_results_total{outcome="empty"} == 1'), "the first scrape")
    assert action["metric"]["kind"] == HOSTILE.replace("\n", r"\n").replace("\t", r"\t").replace("\x1b", r"\x1b")
    assert query('killcord_spend_usd_total{agent="bot", model="m"} == 0.25')
    assert query('killcord_tokens_total{model="m"} == 70')
    assert query('killcord_run_steps_sum{unit="declared"} == 2')
    assert query('killcord_limit_used{count="actions"} == 1')
    assert not query('ALERTS{alertstate="firing"}')
    rig.cli("trip")
    wait_for(lambda: query('ALERTS{alertname="KillcordLocked", alertstate="firing", agent="bot"}'), "the alert")
    assert query('increase(killcord_trips_total{rule="manual"}[1m]) > 0')


def test_promtool_accepts_the_metrics_and_each_one_is_documented(rig):
    rig.run(AGENT)
    text = rig.cli("export", "prometheus").stdout
    promtool(rig, "check", "metrics", input=text)
    names = set(re.findall(r"# TYPE (\w+)", text))
    assert names == set(re.findall(r"^\| `(killcord_\w+)`", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE))
    assert set(re.findall(r"(killcord_\w+?)(?:_bucket)?\b", rig.cli("export", "rules").stdout)) <= names


def test_each_example_rule_fires_on_its_trouble_and_not_before(rig):
    limit, bucket = '{on_breach="trip"}', 'killcord_run_steps_bucket{{unit="declared", le="{}"}}'.format
    troubles = {
        "Locked": {"killcord_locked": "0x99 1x20"},
        "LeftItsBaseline": {'killcord_warnings_total{rule="baseline"}': "0x99 1x20"},
        "LimitNearlyFull": {f"killcord_limit_used{limit}": "50x99 95x20", f"killcord_limit_max{limit}": "100x120"},
        "RunsGrewLong": {bucket(8): "0+9x99 891x20", bucket(500): "0+9x120", bucket("+Inf"): "0+9x120"},
        "ToolIsWastingCalls": {
            'killcord_results_total{outcome="ok"}': "0+9x95 855x24",
            'killcord_results_total{outcome="empty"}': "0x99 9+9x20",
        },
        "WaitsForAPerson": {"killcord_approvals_pending": "0x45 1x80"},
        "MetricsAreMissing": {"killcord_locked": "0x99 stale"},
    }

    def case(alert, series, fine_at="99m", firing_at="111m"):
        firing = f'count(ALERTS{{alertname="Killcord{alert}", alertstate="firing"}})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {"expr": firing, "eval_time": fine_at, "exp_samples": []},
                {"expr": firing, "eval_time": firing_at, "exp_samples": [{"labels": "{}", "value": 1}]},
            ],
        }

    quick = [case(*trouble) for trouble in troubles.items()]
    slow = [case("BoundIsUnfed", {"killcord_unfed_bounds": "1x1500", "killcord_running": "1x1500"}, "23h", "25h")]
    rules = rig.cli("export", "rules").stdout
    assert rules.count("- alert:") == len(quick + slow)
    (rig.work / "rules.yml").write_text(rules)
    promtool(rig, "check", "rules", "rules.yml")
    for every, cases in (("3m", quick), ("1h", slow)):
        settings = {"rule_files": ["rules.yml"], "evaluation_interval": every, "tests": cases}
        (rig.work / "cases.yml").write_text(json.dumps(settings))
        promtool(rig, "test", "rules", "cases.yml")


def test_labels_are_bounded_and_counters_outlast_old_journal_files(rig):
    rig.run("ask = connect(); [ask(op='act', kind=f'kind {number}') for number in range(300)]")
    counted = samples(rig, "killcord_actions_total")
    assert (len(counted), sum(sample.value for sample in counted)) == (MOST_NAMES + 1, 300)
    old = max(rig.state.glob("journal/*"))
    old.with_stem(f"{int(old.stem) + 1:08}").write_text('{"type":"act","n":999,"at":1,"kind":"new"}\n')
    old.unlink()
    assert sum(sample.value for sample in samples(rig, "killcord_actions_total")) == 301
