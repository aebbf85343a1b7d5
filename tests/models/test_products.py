import pytest
import torch

from hetrlhf.models.products import fast_products

CPU = torch.device("cpu")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
@pytest.mark.parametrize("shape", [(5, 256), (2, 3, 256), (256,), (0, 256)])
@pytest.mark.parametrize("bias", [True, False])
def test_products_match_float64_and_go_through_onednn(shape, bias):
    layer, states = torch.nn.Linear(256, 256, bias), torch.randn(*shape, 2)[..., 0]
    with torch.no_grad(), torch.autograd.profiler.profile() as profile, fast_products(CPU, torch.float32):
        found = layer(states)
    torch.testing.assert_close(found, layer.double()(states.double()).float())
    used = any(event.name == "aten::mkldnn_linear" for event in profile.function_events)
    assert used == (len(shape) > 1 and shape[0] > 0)
