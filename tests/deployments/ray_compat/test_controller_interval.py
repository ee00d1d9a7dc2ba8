from deployments.contract.table import ModelEntry, Route, Table
from deployments.ray_compat.controller_interval import ControllerInterval


def test_the_controller_is_quick_around_a_change_and_slow_between():
    told = []
    interval = ControllerInterval(told.append)

    def at(now, number, app="app", under_way=False, idle=False):
        told.clear()
        interval.follow(Table(number, {"m": ModelEntry({1: Route("r", app, None, 1)})}), under_way, idle, now)
        return list(told)

    assert [at(0, 1), at(1, 1), at(6, 1), at(7, 1)] == [[0.1], [], [1], []]
    assert at(70, 1) == [1]  # in case it has restarted
    assert [at(70.1, 1, idle=True), at(70.2, 1)] == [[2], [1]]
    assert [at(71, 1, under_way=True), at(80, 1, under_way=True)] == [[0.1], []]
    assert [at(81, 2, app=None), at(90, 2, app=None)] == [[], [0.3]]
