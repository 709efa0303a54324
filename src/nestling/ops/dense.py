import torch.nn.functional as F
def linear(x, weight):
    return F.linear(x, weight)
def fast_bfloat16(device):
    return False
def tune_process():
    pass
