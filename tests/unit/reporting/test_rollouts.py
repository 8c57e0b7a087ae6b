import json
import re
from pathlib import Path

import kit
import pytest

from rlhf.reporting import charts as drawing
from rlhf.reporting.groups import read_rollouts
from rlhf.reporting.html import _samples_by_evaluation, write_report
from rlhf.reporting.rollout_log import RolloutLog
from rlhf.reporting.run_folder import RunFolder


def rollout(text="yes", reward=1.0, group=0, finished=True, **fields):
    messages = [{"role": "user", "content": f"question {group}"}, {"role": "assistant", "content": text, **fields}]
    return {"group": group, "messages": messages, "reward": reward, "parts": {"right": reward}, "finished": finished}


def iterations():
    return [row["iteration"] for row in kit.read_lines("run/rollouts.jsonl")]


def test_a_run_logs_whole_groups_and_one_that_logs_none_leaves_no_file(train):
    train(rl__algorithm="grpo", rl__kl_coef=0, rl__logged_rollouts=3)
    assert iterations() == [1] * 4 + [2] * 4
    assert kit.read_lines("run/rollouts.jsonl")[0].keys() == {"iteration", "dataset", *rollout()}
    assert Path("run/report.html").read_text().count("<article") == 8
    train(rl__logged_rollouts=0, rl__iterations=1, overwrite=True)
    assert not Path("run/rollouts.jsonl").exists()


@pytest.mark.parametrize("replaced", [False, True])
def test_a_users_own_file_is_kept_through_a_resume_and_an_overwrite(train, caplog, replaced):
    train(rl__iterations=1, rl__logged_rollouts=8 * replaced)
    kit.write_lines(mine := Path("run/rollouts.jsonl"), [rollout("my own") | {"iteration": 9}])
    before = mine.read_text()
    train(train__resume=True)
    train(rl__iterations=1, overwrite=True)
    assert mine.read_text() == before and "no rollouts are logged" in caplog.text
    assert "my own" not in Path("run/report.html").read_text()


def test_going_back_drops_later_lines_and_half_written_ones():
    log = RolloutLog(RunFolder("run"))
    for iteration in (1, 2, 3):
        log.append(iteration, [rollout(), rollout()])
    log.forget_after(2)
    with log.path.open("a") as file:
        file.write('{"itera')
    log.forget_after(2)
    log.append(3, [rollout()])
    assert iterations() == [1, 1, 2, 2, 3]
    log.forget_after(0)
    assert not log.path.exists()


def test_going_back_passes_a_row_whose_iteration_is_not_a_number():
    log = RolloutLog(RunFolder("run"))
    for iteration in (1, "2", 3):
        log.append(iteration, [rollout()])
    log.forget_after(2)
    assert iterations() == [1, "2"]


def test_secrets_are_hidden_even_where_json_would_escape_them(monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", secret := 'a "long" pässword')
    call = {"function": {"name": "f", "arguments": {"key": secret, "x": float("nan")}}}
    RolloutLog(RunFolder("run")).append(1, [rollout("a\nhf_" + "x" * 34, tool_calls=[call])])
    reply = kit.read_lines("run/rollouts.jsonl")[0]["messages"][1]
    assert reply["content"] == "a\nREDACTED"
    assert reply["tool_calls"][0]["function"]["arguments"] == {"key": "REDACTED", "x": "nan"}


def test_the_report_shows_a_group_from_best_to_worst_as_text():
    markup, folder = '"></p><script>a</script>', RunFolder("run")
    call = {"function": {"name": markup, "arguments": {"x": 1}}}
    rows = [
        rollout("<think>on and on", -1, finished=False),
        rollout(markup, 2, reasoning_content="hm", tool_calls=[call]) | {"parts": {markup: 0.25}},
        rollout("<think>so</think>no", 0),
    ]
    RolloutLog(folder).append(7, rows)
    write_report([folder], folder.report)
    page = folder.report.read_text()
    best, middle, worst = re.findall("(?s)<article.*?</article>", page)
    assert page.count("<script") == 1 and page.count("question 0") == 1
    assert best.count("&lt;script&gt;") == 3 and all(text in best for text in ("0.25", '"reasoning">hm', "tool call"))
    assert '"said">no<' in middle and "cut off" in worst and "cut off" not in best + middle


def test_traces_count_at_their_size_on_the_page():
    trace = {"text": "a" * 100, "ends": list(range(1, 101)), "advantages": [1] * 100, "values": [0] * 100}
    path = Path(kit.write_lines(Path("log"), [{"iteration": index, "trace": trace} | rollout() for index in range(9)]))
    assert list(read_rollouts(path, 3 * path.stat().st_size).iterations) == [0, 3, 6, 8]


def test_a_large_log_is_thinned_and_a_strange_one_left_out(caplog):
    path = Path(kit.write_lines(Path("log"), [{"iteration": 1 + index // 2} | rollout() for index in range(16)]))
    found = read_rollouts(path, path.stat().st_size // 3 + 1)
    assert {at: len(groups[0].responses) for at, groups in found.iterations.items()} == {1: 2, 4: 2, 7: 2, 8: 2}
    path.write_text(json.dumps({"text": "mine"}) + "\n")
    assert not read_rollouts(path, 1000).iterations and "leaves out" in caplog.text


def test_each_reward_has_a_curve_over_iterations_and_no_kl_is_assumed(charts, monkeypatch):
    monkeypatch.setattr(drawing, "_svg", lambda axes: [line.get_xydata().tolist() for line in axes.lines])
    row = {"step": 8, "iteration": 2, "rollout_scores/parts/a": 1, "reward/parts/a": 2, "rollout_scores/parts/b": 3}
    drawn = dict(drawing.charts({"run": [row | {"reward/mean": 0}]}))
    assert (drawn["Reward: a"], drawn["Reward: b"]) == ([[[2, 1]], [[2, 2]]], [[[2, 3]]])
    assert not any("KL" in title for title in drawn)


def test_held_out_samples_are_shown_in_the_order_of_their_iterations(tmp_path):
    rows = [{"step": i, "iteration": i, "prompt": "p", "output": "o", "reward": 0} for i in (0, 4, 8, 12)]
    kit.write_lines(tmp_path / "samples.jsonl", rows)
    assert list(_samples_by_evaluation(RunFolder(tmp_path))) == [f"Iteration {i}" for i in (0, 4, 8, 12)]
