"""An endpoint that picks a model for each request."""

from support import completion, gate, last_text, probes


def test_a_router_is_scored_only_if_the_lab_says_that_it_is_one(lab, endpoint):
    endpoint.script = lambda body: completion(last_text(body)) | {"model": f"picked for {last_text(body)}"}
    probes(lab, 4, endpoint.model(extra="routed = false"), gate(["hosted"], ["s.match >= 100%"]))
    lab("gate", "g", status=4)
    lab.edit("routed = false", "routed = true")
    lab("gate", "g")
