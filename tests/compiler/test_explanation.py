import html
from html.parser import HTMLParser

import opweave as torch

KEY = "<script>alert(1)</script>"


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.links = [], []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]


def backend(graph, example_inputs):
    graph.kernels = [f"kernel {KEY}"]
    return graph


def branchy(table):
    y = table[KEY].relu() + 1
    if y.any():  # <b>
        y = y * 2
    return y


def test_the_table_and_the_page(tmp_path):
    found = torch.explain(branchy, backend=backend)({KEY: torch.ones(2)})
    assert found.result.tolist() == [4, 4]
    assert (found.graph_count, found.graph_break_count, found.op_count) == (2, 1, 4)
    line = f"test_explanation.py:{branchy.__code__.co_firstlineno + 2}"
    for part in ("2 graphs, 1 graph break", line, "if y.any():", "tensor's data", "kernel <"):
        assert part in str(found)
    assert any("float32[2]" in each for each in found.parts[0].guards)
    found.save(tmp_path / "page.html")
    page = Tags((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert page.tags.count("svg") == 2
    assert page.tags.count("g") == sum(len(each.graph.nodes) for each in found.graphs)
    assert not {"script", "b", "link"} & {*page.tags}
    assert page.links == ["#graph1", "#graph2"]


def test_weights_are_named_beside_their_operator_and_a_residual_gets_a_rail():
    layer = torch.nn.Linear(2, 2)
    html = torch.explain(lambda x: x + layer(x).relu(), backend="eager")(torch.ones(2)).html()
    assert Tags(html).tags.count("g") == 5
    assert ">layer.weight, bias</text>" in html
    assert html.count('<path class="rail') == 1


def test_a_notebook_shows_the_page_in_a_frame():
    explanation = torch.explain(lambda x: x + 1, backend="eager")(torch.ones(2))
    shown = explanation._repr_html_()
    assert shown.count("<") == 2 and explanation.html() in html.unescape(shown)
