import torch
from torch import nn

from fplint.ops.containers import map_tensors, named_leaves, tensors_in
from fplint.ops.events import OpStream
from fplint.ops.sites import Locator


class Block(nn.Module):
    def forward(self, x):
        é = x.exp()
        return é.add_(1) + é.sin() + é.sin()


def test_an_event_has_its_module_line_column_operands_and_result():
    model, events = nn.Sequential(Block()), []
    locator = Locator(model)
    with OpStream([events.append], locator):
        locator.run(lambda: model(torch.zeros(2)))
    line = Block.forward.__code__.co_firstlineno
    found = [(each.name, each.id.occurrence, each.site.line - line, each.site.column) for each in events[1:]]
    assert found == [
        ("exp", 0, 1, 13),
        ("add", 0, 2, 16),
        ("sin", 0, 2, 28),
        ("add", 1, 2, 16),
        ("sin", 1, 2, 38),
        ("add", 2, 2, 16),
    ]
    assert {(each.site.layer, each.site.file) for each in events[1:]} == {("0", __file__)}
    assert (events[2].args[0].tolist(), events[2].result.tolist()) == ([1, 1], [2, 2])


def test_containers_are_walked_in_one_order_and_objects_once():
    normal = torch.distributions.Normal(torch.zeros(1), torch.ones(1))
    normal.itself = normal
    value = {"a": [torch.ones(1), (torch.ones(2), 3)], 4: torch.ones(3), "d": normal}
    assert [name for name, _ in named_leaves(value)] == ["a[0]", "a[1][0]", "a[1][1]", "[4]", "d"]
    assert [len(each) for each in tensors_in(map_tensors(lambda x: x.repeat(2), value))] == [2, 4, 6]
    assert [len(each) for each in tensors_in(value, objects=True)] == [1, 2, 3, 1, 1]
