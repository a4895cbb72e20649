from sae.analysis.features.feature import Example, FeatureList


def test_an_example_marks_its_focus_and_escapes_its_text():
    example = Example(["<b>", " cat", "\n"], [0.0, 2.0, 1.0], focus=1, quantile=0.5)
    assert str(example) == r"<b>« cat»\n"
    html = example._repr_html_()
    assert "&lt;b&gt;" in html
    assert 'title="2"> cat</span>' in html


def test_a_feature_list_has_one_row_per_feature(indexed_scope):
    features = FeatureList(indexed_scope.features[id] for id in (5, 7, 2))
    assert [line.split()[0] for line in str(features).splitlines()] == ["feature", "5", "7", "2"]
    assert features._repr_html_().count("<tr><td>") == 3
