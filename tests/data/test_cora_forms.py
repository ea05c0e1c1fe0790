"""Cora as two tables, as gnn-benchmark's .npz and in Planetoid's layout is one graph."""

from collections import Counter

from svi_ext.data import load_graph


def undirected(data):
    return {frozenset(edge) for edge in data.edge_index.T.tolist()}


def colours(data, palette):
    """Colour each node by its features, then by its neighbours' colours, whatever their order."""
    neighbours = [[] for _ in range(data.num_nodes)]
    for a, b in undirected(data):
        neighbours[a].append(b)
        neighbours[b].append(a)
    colour = [palette.setdefault(row.tobytes(), len(palette)) for row in data.x.numpy()]
    for _ in range(3):
        keys = [(colour[n], *sorted(colour[m] for m in near)) for n, near in enumerate(neighbours)]
        colour = [palette.setdefault(key, len(palette)) for key in keys]
    return colour


def test_the_three_forms_are_one_graph(data_root):
    tables = load_graph(data_root / "cora_linqs", nodes="cora.content.gz", edges="cora.cites")
    npz = load_graph(data_root / "npz_gnn_benchmark/cora.npz")
    planetoid = load_graph(data_root / "planetoid/Cora")
    assert (tables.x.shape, len(undirected(tables)), tables.num_classes) == ((2708, 1433), 5278, 7)

    palette = {}
    ours = colours(tables, palette)
    for other in (npz, planetoid):
        theirs = colours(other, palette)
        assert Counter(theirs) == Counter(ours)
        # Nodes of one colour are twins, so any pairing of them will do. The edges then prove it.
        orders = (sorted(range(2708), key=colour.__getitem__) for colour in (theirs, ours))
        match = dict(zip(*orders, strict=True))
        order = [match[node] for node in range(2708)]
        assert other.x.equal(tables.x[order])
        assert {frozenset(map(match.get, e)) for e in undirected(other)} == undirected(tables)
        class_pairs = set(zip(other.y.tolist(), tables.y[order].tolist(), strict=True))
        assert len(class_pairs) == other.num_classes == 7

    def labels(data):
        return {node: data.class_names[c] for node, c in zip(data.node_ids, data.y, strict=True)}

    assert labels(npz) == labels(tables)
