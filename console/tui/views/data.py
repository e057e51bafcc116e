from gatelab.console.tui.views.lab import LabView


class DataView(LabView):
    PLACE = "Data"
