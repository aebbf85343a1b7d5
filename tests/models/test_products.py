import pytest
import torch

from hetrlhf.runtime.products import fast_products

CPU = torch.device("cpu")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
@pytest.mark.parametrize(
    ("shape", "large"), [((100, 256), True), ((3, 33, 256), True), ((256,), False), ((0, 256), False)]
)
@pytest.mark.parametrize("bias", [True, False])
def test_products_match_float64_and_large_ones_go_through_onednn(shape, large, bias):
    layer, states = torch.nn.Linear(256, 200, bias), torch.randn(*shape, 2)[..., 0]
    with torch.no_grad(), torch.autograd.profiler.profile() as profile, fast_products(CPU, torch.float32):
        found = layer(states)
    torch.testing.assert_close(found, layer.double()(states.double()).float())
    assert found.is_contiguous()
    assert any(event.name == "aten::mkldnn_convolution" for event in profile.function_events) == large
