from gatelab.console.tui.views.lab import LabView


class ScorecardsView(LabView):
    PLACE = "Scorecards"
