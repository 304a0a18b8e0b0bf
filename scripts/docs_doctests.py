"""A Griffe extension, so that the site shows a docstring's doctest as code."""

import re

import griffe


class FencedDoctests(griffe.Extension):
    def on_instance(self, *, obj, **others):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value)
