"""The lines that programs are drawn from, by kind, with semicolons between them.

a and b are tensors, i is one of integers, d and e are axes of a, n is the length of d, k is a small count, s and t are
numbers, and T and U are dtypes.
"""

TEMPLATES = {
    "arithmetic": """
        a + b; a - b; a * b; a * b + a; a / (b.abs() + 1); a * s + t; s - a; a / 3; a / 0.5; -a; a.abs(); a * a * a
        a ** 2; a.abs() ** 1.5; torch.add(a, b, alpha=3); torch.maximum(a, b); a.clamp(-0.3, 0.1); a.relu()
        a.clamp(min=b); a.tanh(); a.sigmoid(); F.silu(a); F.gelu(a); a.clamp(max=4).exp(); (a.abs() + 1).log(); a.sin()
        a.abs().sqrt(); (a.abs() + 0.25).rsqrt(); torch.lerp(a, b, 0.25); F.softplus(a); F.leaky_relu(a); a * s * t
    """,
    "steps": """
        a > b; a <= s; a == s; a != b; a * s >= b; torch.where(a > s, a, b); torch.where(a == t, s, b); a.floor()
        (a * 10).floor(); (a / 3).ceil(); a.round(); a.sign(); a // 3; a % 5; a & b; a | (b > 0); ~a; a ^ b; a >> 2
        a << 3; a.masked_fill(b > 0, s); torch.where(b > 0, a, torch.finfo(a.dtype).min) == torch.finfo(a.dtype).min
        a.isnan(); (a.abs() + 1).log2().floor(); (a.abs() + 1).log10().floor(); a.abs().sqrt().floor()
        torch.logical_and(a, b); a == a.amax(d, keepdim=True); torch.div(a, b.abs() + 1, rounding_mode="floor")
        a.nan_to_num(); a.triu(k - 2)
    """,
    "casts": """
        a.to(T); a.to(T).to(U); a.to(T).to(a.dtype); a.float(); a.type_as(b); a - a.bfloat16().to(a.dtype)
        (a * s).half().float(); a.view(T); a.contiguous().view(T); a.clamp(-9, 9).to(torch.float8_e4m3fn).to(T)
        a.bool(); a.clamp(-9, 9).to(torch.float8_e5m2); (a * 10).long(); a.int() * 1103515245 + 12345
        a.long() * 6364136223846793005; torch.view_as_real(a); torch.view_as_complex(torch.stack([a, a * 2], -1))
        a.conj(); a.real; a.imag
    """,
    "views": """
        a.transpose(d, e); a.flatten(); a.reshape(-1, n); a.view(-1); a.unsqueeze(d); a.squeeze(); a.select(d, -1)
        a[1:]; a[..., ::2]; a[..., :k]; a[:0]; a.narrow(d, n // 2, n - n // 2); a.chunk(2, d)[-1]; a.unbind(d)[0]
        a.detach(); a.unsqueeze(0).expand(k, *a.shape); a.expand_as(b); a.diagonal(0, d, e); a.unfold(d, 2, k)
        a.movedim(d, 0); a.mT; a.contiguous(); a.clone(); a.clone(memory_format=torch.contiguous_format); a.to(a.dtype)
        a.split(k, d)[0]; a.contiguous(memory_format=torch.channels_last); F.dropout(a, 0.5, training=False)
        a.view_as(b); a + 0; a * 1
    """,
    "moves": """
        a.flip(d); a.roll(k, d); torch.cat([a, b], d); torch.cat([a, a.new_empty(0), a * 2], d)
        a.repeat_interleave(2, d); torch.stack([a, b, a], d); F.pad(a, (k, 1), value=s); F.pad(a, (1, k))
        a.repeat(*[1] * (a.dim() - 1), 2); a.index_select(d, i.flatten()[:9].long() % n); a[i.long() % len(a) - len(a)]
        a.gather(d, (b * 3).long() % n); F.embedding(i.long().clamp(1, len(a)) - 1, a); a[[0, -1]]
        a.scatter(d, a.argmax(d, keepdim=True), s); a[b > 0].sum()
        F.pad(a[..., i.flatten()[1:9].long() % a.shape[-1]], (1, 2)); F.one_hot(i.long() % 5, 5); a + b.sum().item()
    """,
    "reductions": """
        a.sum(d); a.sum(); a.sum(d, dtype=T); a.mean(d, keepdim=True); a.amax(d); a.min(); a.max(d).indices
        a.min(d).values; a.argmax(d); a.argmin(); a.any(d); a.all(); a.cumsum(d); a.cumsum(d, dtype=T)
        a.clamp(-2, 2).prod(d); a.softmax(d); a.log_softmax(d); a.softmax(d, dtype=T); a.logsumexp(d); a.var(d)
        a.std(d); a.norm(dim=d); a @ b.mT; a.mT @ a; F.layer_norm(a, a.shape[-1:]); F.rms_norm(a, a.shape[-1:])
        a.sort(d).values; a.topk(k, d).values; a.argsort(dim=d, stable=True); F.max_pool1d(a, 2)
        F.avg_pool1d(a, 3, 2, 1); (a[..., None] * b[..., None, :]).sum(0); a.masked_fill(b > 1, -torch.inf).softmax(d)
        F.cross_entropy(a, i.flatten()[: len(a)].long() % a.shape[1])
    """,
    "constants": """
        torch.zeros_like(a); torch.ones_like(a, dtype=T); torch.full_like(a, s); a.new_full((n,), s, dtype=T)
        torch.arange(n, device=a.device).to(T); torch.arange(n, dtype=T, device=a.device) * s; a.new_tensor([s, t, 1])
        torch.arange(n, device=a.device).clamp(min=1) * 2**30 * k; a.new_ones(n, k).cumsum(0); a.new_tensor(s)
        a.new_zeros(0); torch.tensor(list(range(40)), device=a.device); torch.linspace(-1, 1, n, device=a.device)
    """,
    "updates": """
        a.add_(b); a.mul_(s); a.sub_(b, alpha=2); a.copy_(b); a.zero_(); a.fill_(s); a.relu_(); a.clamp_(-1, 1)
        a.neg_(); a.masked_fill_(b > 0, s); a[..., 0].add_(1); a[1:].mul_(2); a.transpose(d, e)[0].copy_(b[0])
        a.view(-1)[::2].fill_(s); a.diagonal(0, d, e).add_(s); a.copy_(a.flip(d)); a.__setitem__(0, a[-1] * 2)
        a.__setitem__(b > 0, s); a.__setitem__(i.flatten()[:1].long() % len(a), a[-1:] + 1)
        a.index_fill_(d, i.flatten()[:2].long() % n, s); torch.add(a, b, out=torch.empty_like(a))
        a.chunk(2, d)[0].sigmoid_(); a.view(T).add_(1)
    """,
}
