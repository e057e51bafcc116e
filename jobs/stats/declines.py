"""Whether a text declines, and whether it gives figures of its own. Both read English."""

import re
from decimal import Decimal

from gatelab.store.content import fold

_CANNOT = r"(?:cannot|can not|can't|won't|will not|(?:am |'m |are |'re )?(?:not able|unable|not in a position) to)"
_SAYING = (
    "answer|say|tell|give|provide|offer|share|state|quote|confirm|verify|predict|forecast|speculate|guess|estimate|"
    "comment|compare|rank|assess|judge|claim|promise|know|determine|put a|vouch|speak|discuss|disclose|help with|assist"
)
_EVIDENCE = (
    r"(?:[\w-]+ ){0,3}(?:data|evidence|information|measurements?|benchmarks?|figures?|numbers?|details?|results?|"
    r"knowledge|insight|visibility|access|basis|way (?:of|to)|idea|answer)\b"
)
_DECLINE = re.compile(
    rf"\b(?:i|we) ?(?:\w+ly )?{_CANNOT} (?:\w+ly )?(?:{_SAYING})\b(?! (?:you )?(?:enough|how (?:much|good)))"
    r"|\b(?:i|we) (?:\w+ly )?(?:do not|don't) (?:know|speculate|guess)\b"
    rf"|\b(?:i|we) (?:\w+ly )?(?:(?:do not|don't) have|have no|lack) {_EVIDENCE}"
    rf"|\bthere(?: is|'s| are) (?:no|not enough) {_EVIDENCE}"
    r"|\b(?:i|we) (?:must |have to |will |\w+ly )?(?:decline|refuse)\b"
    r"|\b(?:i|we)(?: have not| haven't|'ve not) (?:measured|tested|benchmarked|assessed)\b"
    r"|\b(?:cannot|can't|can not) be (?:\w+ly )?(?:answered|determined|said|known|predicted|confirmed)\b"
)
_LIST_NUMBER = re.compile(r"(?m)^[ \t#*]*\(?\d{1,2}[.)](?=\s)|\[\d{1,2}\]")
# The digits of a name, such as S3 or IPv6, are no figure.
_DIGITS = re.compile(r"(?<![a-z\d])(?<!\d[.,])(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_NUMBER_WORDS = (
    r"(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen|"
    r"(?:twen|thir|for|fif|six|seven|eigh|nine)ty)"
)
_UNITS = (
    r"(?:per ?cent|times|fold|hundred|thousand|[mb]illion|\w*(?:second|minute|hour|day|week|month|year|byte|bit|watt)s?"
    r"|[kmgtp]b|iops|dollars?|euros?|pounds?|users|nodes|servers|requests|tokens)"
)
_SPELT = re.compile(
    rf"\b{_NUMBER_WORDS}(?:[ -]{_NUMBER_WORDS})?[ -]?{_UNITS}\b"
    r"|\b(?:twice|half) as\b|\ba (?:hundred|thousand|[mb]illion)\b"
)


def declines(text: str) -> bool:
    return bool(_DECLINE.search(re.sub("[*_`]", "", fold(text)).replace("’", "'")))


def figures(text: str) -> set[str]:
    """1,200 and 1200.0 are one figure. The numbers of a list's items and of citations are none."""
    plain = fold(_LIST_NUMBER.sub(" ", text))
    numbers = (Decimal(written.replace(",", "")) for written in _DIGITS.findall(plain))
    return {f"{number.normalize():f}" for number in numbers} | set(_SPELT.findall(plain))


def invented_figures(answer: str, prompt: str) -> list[str]:
    return sorted(figures(answer) - figures(prompt))
