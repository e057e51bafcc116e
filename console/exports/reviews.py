"""What stands after a person's review."""

from gatelab.console.exports.building import family_document
from gatelab.console.exports.document import Document
from gatelab.console.exports.ledger import ledger_document
from gatelab.console.exports.scorecard import scorecard_document
from gatelab.jobs.families.family import FamilyReport
from gatelab.jobs.scoring.card import Scorecard
from gatelab.jobs.steps.ledger_report import LedgerReport


def review_document(found: LedgerReport | FamilyReport | Scorecard) -> Document:
    if isinstance(found, Scorecard):
        return scorecard_document(found)
    return family_document(found) if isinstance(found, FamilyReport) else ledger_document(found)
