"""What other libraries' cells compute, in plain PyTorch, under their own parameter names."""

import torch
from torch import nn


class JoinedCell(nn.Module):
    """One convolution over the input joined with h."""

    def __init__(self, in_channels, hidden_channels, kernel_size, name, gate_order, bias=True):
        super().__init__()
        self.name, self.gate_order = name, gate_order
        channels = in_channels + hidden_channels, 4 * hidden_channels
        self.add_module(name, nn.Conv2d(*channels, kernel_size, padding="same", bias=bias))

    def forward(self, frame, state):
        hidden, cell = state
        sums = getattr(self, self.name)(torch.cat([frame, hidden], 1))
        gates = dict(zip(self.gate_order, sums.chunk(4, 1), strict=True))
        cell = gates["f"].sigmoid() * cell + gates["i"].sigmoid() * gates["g"].tanh()
        return gates["o"].sigmoid() * cell.tanh(), cell


class NdrplzStack(nn.Module):
    """Batch first. Gives every layer's output and state."""

    def __init__(self, in_channels, hidden_channels, kernel_sizes, bias=True):
        super().__init__()
        self.hidden_channels = hidden_channels
        sizes = zip([in_channels, *hidden_channels], hidden_channels, kernel_sizes, strict=False)
        self.cell_list = nn.ModuleList(JoinedCell(*each, "conv", "ifog", bias) for each in sizes)

    def forward(self, frames):
        outputs, states = [], []
        for cell, channels in zip(self.cell_list, self.hidden_channels, strict=True):
            state = [frames.new_zeros(len(frames), channels, *frames.shape[3:])] * 2
            steps = []
            for frame in frames.unbind(1):
                state = list(cell(frame, state))
                steps.append(state[0])
            frames = torch.stack(steps, 1)
            outputs.append(frames)
            states.append(state)
        return outputs, states


class OpenSTLCell(nn.Module):
    def __init__(self, in_channels, hidden_channels):
        super().__init__()

        def convolution(channels, gates):
            return nn.Sequential(
                nn.Conv2d(channels, gates * hidden_channels, 3, padding=1, bias=False)
            )

        self.conv_x, self.conv_h = convolution(in_channels, 4), convolution(hidden_channels, 4)
        self.conv_o = convolution(2 * hidden_channels, 1)
        self.conv_last = nn.Conv2d(2 * hidden_channels, hidden_channels, 1, bias=False)

    def forward(self, frame, state):
        i, f, g, o = (self.conv_x(frame) + self.conv_h(state[0])).chunk(4, 1)
        cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell


class HzzoneCell(nn.Module):
    def __init__(self, in_channels, hidden_channels, map_size):
        super().__init__()
        self._conv = nn.Conv2d(in_channels + hidden_channels, 4 * hidden_channels, 3, padding=1)
        self.Wci, self.Wcf, self.Wco = (
            nn.Parameter(torch.randn(1, hidden_channels, *map_size)) for _ in range(3)
        )

    def forward(self, frame, state):
        hidden, old = state
        i, f, g, o = self._conv(torch.cat([frame, hidden], 1)).chunk(4, 1)
        cell = (f + self.Wcf * old).sigmoid() * old + (i + self.Wci * old).sigmoid() * g.tanh()
        return (o + self.Wco * cell).sigmoid() * cell.tanh(), cell


class JoinedGRUCell(nn.Module):
    """`names` maps each convolution to its gates. Most have h' = (1 - z) h + z n."""

    def __init__(self, in_channels, hidden_channels, names, z_keeps_h=False, activation=torch.tanh):
        super().__init__()
        self.names, self.z_keeps_h, self.activation = names, z_keeps_h, activation
        for name, gates in names.items():
            channels = in_channels + hidden_channels, len(gates) * hidden_channels
            conv = nn.Conv2d(*channels, 3, padding=1)
            self.add_module(name.partition(".")[0], nn.Sequential(conv) if "." in name else conv)

    def sums(self, gate, frame, hidden):
        ((name, gates),) = [each for each in self.names.items() if gate in each[1]]
        sums = self.get_submodule(name)(torch.cat([frame, hidden], 1))
        return sums.chunk(len(gates), 1)[gates.index(gate)]

    def forward(self, frame, hidden):
        r, z = (self.sums(gate, frame, hidden).sigmoid() for gate in "rz")
        n = self.activation(self.sums("n", frame, r * hidden))
        return z * hidden + (1 - z) * n if self.z_keeps_h else (1 - z) * hidden + z * n


class MetNetGRUCell(nn.Module):
    def __init__(self, in_channels, hidden_channels):
        super().__init__()
        self.conv_zr = nn.Conv2d(in_channels + hidden_channels, 2 * hidden_channels, 3, padding=1)
        self.conv_h1 = nn.Conv2d(in_channels, hidden_channels, 3, padding=1)
        self.conv_h2 = nn.Conv2d(hidden_channels, hidden_channels, 3, padding=1)

    def forward(self, frame, hidden):
        z, r = self.conv_zr(torch.cat([frame, hidden], 1)).sigmoid().chunk(2, 1)
        return (1 - z) * (self.conv_h1(frame) + r * self.conv_h2(hidden)).tanh() + z * hidden
