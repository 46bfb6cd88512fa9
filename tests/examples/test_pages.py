"""The pages show code from the examples, which the other tests here run."""

import re

import pytest

import looper
from tests.examples import reference
from tests.support import ROOT

EXAMPLES = {
    "django": "django_shop",
    "flask": "flask_reminders",
    "fastapi": "fastapi_webhooks",
    "windows": "windows_service",
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_each_block_is_in_the_file_that_it_names(page):
    text = (ROOT / f"docs/{page}.md").read_text("utf-8")
    blocks = re.findall(r"```(?:python|toml)\n(.*)\n([\s\S]*?)```", text)
    assert blocks
    for heading, code in blocks:
        file = ROOT / "examples" / EXAMPLES[page] / heading.removeprefix("# ")
        assert code in file.read_text("utf-8"), heading


def test_the_reference_is_up_to_date_and_has_every_name():
    text = reference.PAGE.read_text("utf-8")
    assert text == reference.page(), "run: python -m tests.examples.reference"
    assert [name for name in looper.__all__ if f"### `{name}`" not in text] == []
