"""The dashboard and the alerts ask only for what a running server gives."""

import re

from prometheus_client.parser import text_string_to_metric_families

from deployments.contract.errors import HTTP_STATUS
from tests.support.images import png
from tests.support.promtool import ALERTS, DASHBOARD, TARGETS, needs_promtool, promtool

LABELS = re.compile(r'(\w+)(?:=|!=|=~|!~)"|by \((.*?)\)|\{\{ ?(?:\$labels\.)?(\w+)|, (\w+)\)$')


def scrape(server):
    server.client["shapes"].predict(png(0))
    return server.http.get("/metrics").text


@needs_promtool
def test_promtool_finds_no_fault_in_the_metrics(zoo):
    promtool("check", "metrics", input=scrape(zoo))


def test_each_metric_label_and_outcome_exists(zoo, keeping):
    keeping("shapes.yaml", "shapes", below=1)
    families = list(text_string_to_metric_families(scrape(zoo)))
    seen = {sample.labels.get("outcome") for family in families for sample in family.samples}
    served = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    uses = [f"{each['expr']} {each['annotations']['summary']}" for each in ALERTS]
    uses += [f"{each['expr']} {each['legendFormat']}" for each in TARGETS]
    uses += [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    for text in uses:
        labels = set(re.findall(r"\w+", " ".join(map(" ".join, LABELS.findall(text)))))
        metrics = re.findall(r"tagserve_\w+", text)
        assert labels and (metrics or 'up{job="tagserve"}' in text), text
        for metric in metrics:
            assert labels - {"job", "instance"} <= served[metric], text  # Prometheus adds those two
        for outcomes in re.findall(r'outcome[=!~]+"(.*?)"', text):
            assert set(outcomes.split("|")) <= {*seen, *HTTP_STATUS}
