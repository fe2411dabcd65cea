"""The file of scripted replies."""

from prefixgate.replicas.sim.flags import ScriptedReply, parse_flags


def test_words_that_yaml_would_take_for_numbers_or_truth_stay_text(tmp_path):
    (path := tmp_path / "script.yaml").write_text("- {when: 404, reply: no}\n- reply: 1.50\n")
    script = parse_flags(["serve", "m", "--sim-script", str(path)]).sim_script
    assert script == [ScriptedReply(reply="no", when="404"), ScriptedReply(reply="1.50")]
