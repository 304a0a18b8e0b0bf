"""A MkDocs hook, so that pages which read well as files also build as a site."""

import re


def on_config(config):
    """Headings get the anchors that GitHub gives them."""
    config.mdx_configs.setdefault("toc", {})["slugify"] = _github_anchor


def on_page_markdown(markdown, **others):
    """The site has only docs/, so a link to another file of the repository becomes its path."""

    def as_path(link):
        text, path = link.groups()
        return f"`{path}`" if path.endswith(text.strip("`")) else f"{text} (`{path}`)"

    return re.sub(r"\[([^\]]+)\]\(\.\./([^)]+)\)", as_path, markdown)


def _github_anchor(heading, separator):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", separator)
