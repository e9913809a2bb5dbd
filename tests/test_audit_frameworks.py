import pytest
from test_audit import audit, line_of, outcome

FAULTS = {"accelerate": "clip_each_micro", "fabric": "gradient_scale", "trainer": "gradient_scale"}


@pytest.mark.parametrize("framework", FAULTS)
def test_a_correct_and_a_faulty_script(tmp_path, framework):
    command = f"frameworks.py {framework} --batch {{micro_batch}} --accum {{accum_steps}}"
    cells = audit(tmp_path, {"correct": command, "faulty": command + " --faulty"})
    assert outcome(cells["correct"]) == ("equivalent", []), cells["correct"]
    assert cells["correct"]["effective_batch"] == 16
    assert outcome(cells["faulty"]) == ("differs", [FAULTS[framework]]), cells["faulty"]
    if framework == "accelerate":
        assert cells["faulty"]["causes"][0]["site"] == line_of("frameworks.py", "clip")
