from hetero.worker.tasks.schedule import next_direction


def timetable(stages, micro_batches):
    """What each stage of a chain does in each tick, if everything takes one."""
    forwards, backwards = [0] * stages, [0] * stages
    rows = [[] for _ in range(stages)]
    while backwards[0] < micro_batches:
        values = [micro_batches, *forwards[:-1]]
        gradients = [*backwards[1:], forwards[-1]]
        for stage in range(stages):
            direction = next_direction(
                forwards[stage],
                backwards[stage],
                range(values[stage]),
                range(gradients[stage]),
                stages,
            )
            done = forwards if direction == "forward" else backwards
            rows[stage].append(f"{direction[0].upper()}{done[stage]}" if direction else "..")
            done[stage] += direction is not None
    return [" ".join(row) for row in rows]


def test_three_stages_alternate_forward_and_backward():
    assert timetable(3, 5) == [
        "F0 F1 F2 .. .. B0 F3 B1 F4 B2 .. B3 .. B4",
        ".. F0 F1 F2 B0 .. B1 F3 B2 F4 B3 .. B4 ..",
        ".. .. F0 B0 F1 B1 F2 B2 F3 B3 F4 B4 .. ..",
    ]


def test_an_early_arrival_waits_for_its_turn():
    assert next_direction(0, 0, ready_forward={1}, ready_backward=(), most_held=4) is None
    assert next_direction(2, 0, ready_forward=(), ready_backward={1}, most_held=4) is None
