"""Three nodes on one machine. Their driver is another process, as this one may be on a Ray."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.actors import scenarios


@pytest.fixture(scope="module")
def on_cluster():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as driver:

        def on_cluster(scenario, *arguments):
            return driver.submit(scenario, *arguments).result()

        try:
            on_cluster(scenarios.start)
            yield on_cluster
        finally:
            on_cluster(scenarios.stop)


def test_outputs_and_gradients_across_nodes_equal_plain_torch(on_cluster):
    on_cluster(scenarios.compute_across_nodes)


@pytest.mark.slow
@pytest.mark.long
def test_each_of_ray_datas_actors_runs_a_pipeline_of_its_own(on_cluster):
    on_cluster(scenarios.run_inside_ray_data)


@pytest.mark.slow
def test_experts_on_other_nodes_give_the_plain_models_answers(on_cluster, tmp_path):
    on_cluster(scenarios.spread_experts_over_nodes, str(tmp_path))


def test_neighbours_share_a_node_and_labels_choose_it(on_cluster):
    on_cluster(scenarios.plan_neighbours_together)


@pytest.mark.slow
@pytest.mark.long
def test_pipelines_spread_over_gpus_whose_free_parts_do_not_add_up(on_cluster):
    on_cluster(scenarios.spread_over_the_gpus_of_a_node)


@pytest.mark.slow
def test_training_survives_a_lost_node_with_the_same_bits(on_cluster):
    on_cluster(scenarios.train_through_the_loss_of_a_node)


@pytest.mark.slow
def test_the_autoscaler_sees_the_demand_until_it_is_met_or_closed(on_cluster):
    on_cluster(scenarios.wait_for_a_gpu_node_and_for_its_replacement)


@pytest.mark.slow
def test_a_wait_that_runs_out_says_so_and_withdraws_its_demand(on_cluster):
    on_cluster(scenarios.wait_in_vain)


@pytest.mark.slow
def test_a_frozen_node_gives_a_typed_error_and_closing_returns(on_cluster):
    on_cluster(scenarios.meet_a_frozen_node)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("import sys; sys.modules['hetero'] = None", "lacks hetero; install"),
        ("import hetero; hetero.__version__ = '0.0.1'", "has hetero 0.0.1, but the caller has"),
    ],
    ids=["missing", "another version"],
)
def test_a_node_without_this_hetero_is_named(on_cluster, line, words):
    on_cluster(scenarios.meet_a_node_that_starts_python_with, line, words)
