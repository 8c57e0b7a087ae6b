from pathlib import Path

from local_judge import serving


def test_compare_takes_a_judges_address_and_the_card_only_says_that_there_was_one(train, cli, tiny):
    with serving(lambda *_: 5) as judge:
        train(rewards=[{"judge": judge.url}], rl__iterations=1)
        printed = cli("compare", tiny(), "run", "--judge", judge.url, "--samples", 4)
    assert "Win rate of B by the judge: 50.0%" in printed
    assert "`a judge model`" in Path("run/model/README.md").read_text()
