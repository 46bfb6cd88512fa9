"""The pages show code from the examples, which the other tests here run."""

import re

import pytest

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
