import pytest

from prefixgate.replicas.sim.choice import Script, ScriptPlan


@pytest.fixture
def odd_tokens(monkeypatch):
    """A simulated model then samples each `|` of its script as a cut between two tokens."""
    usual = ScriptPlan.after

    def after(plan, said, tokenizer):
        if "|" not in plan.text:
            return usual(plan, said, tokenizer)
        ids = [id_ for piece in plan.text.split("|") for id_ in tokenizer.encode(piece, False)]
        return Script(ids[len(said) :], plan.ends)

    monkeypatch.setattr(ScriptPlan, "after", after)
