"""Builds the reference from the tables of docs/ops.md.

In the Markdown, a public name links to its source file, so that the link works without a build. In
a build, mkdocstrings renders an entry for each row of those tables, and the links lead there.
"""

import logging
import re

REFERENCE = "ops.md"

_LINK = r"\[`([\w.]+)`\]\(\.\./jaxops/[\w/]+\.py\)"
_log = logging.getLogger("mkdocs.hooks.reference")


def _with_entries(table):
    names = re.findall(rf"^\| {_LINK}", table[0], re.MULTILINE)
    return table[0] + "".join(f'\n<a id="{name}"></a>\n\n::: jaxops.{name}\n' for name in names)


def on_page_markdown(markdown, page, **_):
    """Puts the entries below their table, and points the names at them."""
    if page.file.src_uri == REFERENCE:
        markdown = re.sub(r"(^\|.*\n)+", _with_entries, markdown, flags=re.MULTILINE)
    return re.sub(_LINK, rf"[`\1`]({REFERENCE}#\1)", markdown)


def on_page_content(html, **_):
    """Links the names in the docstrings' "See also" sections."""

    def link(code):
        if f'<a id="{code[1]}">' not in html:
            _log.warning('"See also" names `%s`, which is not in the reference', code[1])
        return f'<a href="#{code[1]}">{code[0]}</a>'

    def with_links(section):
        return re.sub(r"<code>(.*?)</code>", link, section[0])

    return re.sub(r'<details class="see-also".*?</details>', with_links, html, flags=re.DOTALL)
