"""The recipes for the tutorial's script, each through a kill, against the tutorial's own losses."""

import re

import pytest

from tests.support.manual import blocks, tutorial_scripts

pytestmark = pytest.mark.slow

ACCUMULATION, EVALUATION, COMPILING = blocks("docs/guides/recipes.md", "python")[:3]
KILL_ONCE = "if (state.commits, dist.get_rank(), rc.generation()) == (32, 1, 1): os.kill(os.getpid(), 9)"


def losses(text):
    return {int(epoch): float(loss) for epoch, loss in re.findall(r"epoch (\d): \D+([\d.]+)", text)}


@pytest.mark.parametrize(
    ("recipe", "killed_after"),
    [
        pytest.param(ACCUMULATION, "state.commit()", id="accumulation"),
        pytest.param(EVALUATION, "rc.heartbeat()", id="evaluation"),
        # Inductor would spend a minute in the C++ compiler.
        pytest.param(
            COMPILING.replace("compile(model)", "compile(model, backend='aot_eager')"),
            "state.commit()",
            id="compile",
        ),
    ],
)
def test_a_recipe_gives_the_tutorials_losses_through_a_kill(launch, write, recipe, killed_after):
    recipe = re.sub(rf"( +){re.escape(killed_after)}\n", rf"\g<0>\1{KILL_ONCE}\n", recipe)
    script = re.sub(
        r"(?s)@rc\.elastic.*(?=^train\(state\))", lambda _: recipe, tutorial_scripts()[1], flags=re.M
    )
    # Three workers have unequal shares.
    job = launch("--nproc-per-node=3", "--max-restarts=1", write("train.py", script)).ends_with(0)
    assert "recovery 1 of 1" in job.err
    assert losses(job.out) == pytest.approx(losses(blocks("docs/tutorial.md", "console")[1]), abs=2e-4)
