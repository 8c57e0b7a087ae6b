"""OpenEnv and reasoning-gym, with the real packages."""

import threading
import time

import kit
import pytest

import rlhf
from reward_models.rules import reasoning_gym
from rlhf.data.readers.reasoning_gym import gym_rows

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def openenv_url():
    import uvicorn
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Say(Action):
        message: str

    class Heard(Observation):
        text: str

    class Countdown(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None, **_):
            self.left = seed
            return Heard(text=f"{seed} left")

        def step(self, action, **_):
            self.left -= 1
            return Heard(text=f"{self.left} left", reward=len(action.message), done=not self.left)

    app, port = create_fastapi_app(Countdown, Say, Heard, max_concurrent_envs=32), kit.free_port()
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_level="error"))
    (thread := threading.Thread(target=server.run)).start()
    while thread.is_alive() and not server.started:
        time.sleep(0.05)
    yield f"http://127.0.0.1:{port}"
    server.should_exit = True
    thread.join()


def on_openenv(recipe, **arguments):
    config = recipe(
        rewards=[], environment="rlhf.rollout.openenv:OpenEnv", environment_args=arguments, sampling__max_turns=3
    )
    return rlhf.train(config, prompts=[{"prompt": f"Row {row}", "seed": 1 + row % 3} for row in range(20)])


def test_each_episode_is_a_session_on_an_openenv_server(recipe, openenv_url):
    on_openenv(recipe, url=openenv_url, observation="text")
    for row in kit.read_lines("run/rollouts.jsonl"):
        said, heard = ([message["content"] for message in row["messages"][start::2]] for start in (1, 0))
        assert [text[-6:] for text in heard] == [f"{left} left" for left in range(len(said), 0, -1)]
        assert (row["reward"], row["ending"]) == (sum(map(len, said)), "done")


def test_a_reply_that_is_no_action_is_told_so(recipe, openenv_url):
    on_openenv(recipe, url=openenv_url, action=None)
    assert "reply with one JSON object" in kit.read_lines("run/rollouts.jsonl")[0]["messages"][2]["content"]


def test_a_wrong_field_or_address_is_refused_before_weights_load(recipe, openenv_url, no_weights):
    with pytest.raises(rlhf.InputError, match=r"sends no `txt`. Did you mean `text`"):
        on_openenv(recipe, url=openenv_url, observation="txt")
    with pytest.raises(rlhf.InputError, match=r"`OpenEnv.reset` raised ConnectionError"):
        on_openenv(recipe, url=f"http://127.0.0.1:{kit.free_port()}")


@pytest.mark.parametrize("task", ["leg_counting", "countdown", "spell_backward", "mini_sudoku"])
def test_a_tasks_own_answers_score_1_and_others_less(task):
    rows = list(gym_rows(task, {"size": 3}))
    entries = [row["gym"] for row in rows]
    assert reasoning_gym([f"<think>So.</think> {row['answer']}" for row in rows], entries) == [1] * 3
    assert reasoning_gym([f"It is <answer>{row['answer']}</answer>." for row in rows], entries) == [1] * 3
    assert max(reasoning_gym(["no"] * 3, entries)) < 0.5


def test_a_task_is_a_runs_data_and_reward(train):
    data = {"path": "reasoning_gym:chain_sum", "args": {"size": 40, "max_terms": 2}}
    result = train(datasets=[data], rewards=[{"function": "reward_models.rules:reasoning_gym"}])
    assert "rollout_scores/parts/reasoning_gym" in result.metrics[-1]
    assert "=" in kit.read_lines("run/rollouts.jsonl")[0]["messages"][0]["content"]
    with pytest.raises(rlhf.InputError, match=r"refuses its `args`.*max_term"):
        train(output="other", datasets=[data | {"args": {"max_term": 2}}])
