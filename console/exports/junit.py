"""A scorecard as JUnit XML: a suite for each candidate, and a case for each criterion."""

from xml.etree import ElementTree

from gatelab.console.exports.document import printable
from gatelab.console.exports.scorecard import figure_text
from gatelab.jobs.scoring.card import Scorecard

# Undecided is an error and not a skip, since a build must not go green on missing evidence.
_ELEMENTS = {"fail": "failure", "undecided": "error"}


def to_junit(card: Scorecard) -> str:
    root = ElementTree.Element("testsuites", name=card.gate)
    for name, entry in card.challengers.items():
        suite = ElementTree.SubElement(root, "testsuite", name=f"{card.gate}.{name}")
        cases = [
            (
                finding.rule,
                finding.verdict,
                finding.reason or figure_text(finding.metric, entry.metrics.get(finding.metric)),
            )
            for finding in entry.criteria
        ]
        cases += [("the evidence is sound", "undecided", "; ".join(entry.reasons))] if entry.reasons else []
        for title, verdict, message in cases:
            case = ElementTree.SubElement(suite, "testcase", classname=f"{card.gate}.{name}", name=printable(title))
            if verdict in _ELEMENTS:
                ElementTree.SubElement(case, _ELEMENTS[verdict], message=printable(message))
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
