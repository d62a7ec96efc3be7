from torch import nn


class Chatty(nn.Module):
    def forward(self, x):
        print("a module speaks", flush=True)
        return x + 1
