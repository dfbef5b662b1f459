//! The strongly connected components of a graph, by Gabow's path-based algorithm.

const UNSEEN: usize = usize::MAX;
const DONE: usize = usize::MAX - 1;

/// `edges` has each node's successors. A component comes after all those that it leads to.
pub(super) fn components(edges: &[Vec<usize>]) -> Vec<Vec<usize>> {
    // The nodes that have no component yet, each one's position there, and where components may start.
    let (mut open, mut positions, mut starts) = (Vec::new(), vec![UNSEEN; edges.len()], Vec::new());
    let (mut path, mut found) = (Vec::new(), Vec::new());
    for root in 0..edges.len() {
        path.extend((positions[root] == UNSEEN).then_some((root, 0)));
        while let Some((node, edge)) = path.pop() {
            if edge == 0 {
                positions[node] = open.len();
                starts.push(open.len());
                open.push(node);
            }
            if let Some(&successor) = edges[node].get(edge) {
                path.push((node, edge + 1));
                match positions[successor] {
                    UNSEEN => path.push((successor, 0)),
                    position => while starts.pop_if(|start| *start > position).is_some() {},
                }
            } else if let Some(start) = starts.pop_if(|start| *start == positions[node]) {
                found.push(open.drain(start..).inspect(|&it| positions[it] = DONE).collect());
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_share_a_component_if_they_reach_each_other_and_follow_what_they_reach() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let count = random.usize(1..12);
            let successors = |_| (0..random.u8(..3)).map(|_| random.usize(..count)).collect();
            let edges: Vec<Vec<_>> = (0..count).map(successors).collect();
            let mut reach = Vec::from_iter((0..count).map(|node| 1u16 << node));
            for node in (0..count).cycle().take(count * count) {
                reach[node] = edges[node].iter().fold(reach[node], |all, &to| all | reach[to]);
            }
            let found = components(&edges);
            assert_eq!(found.concat().len(), count, "seed {seed}");
            let place = |node| found.iter().position(|it| it.contains(&node)).unwrap();
            for (a, b) in (0..count * count).map(|pair| (pair / count, pair % count)) {
                let (there, back) = (reach[a] & 1 << b != 0, reach[b] & 1 << a != 0);
                assert_eq!(place(a) == place(b), there && back, "seed {seed}");
                assert!(!there || place(b) <= place(a), "seed {seed}");
            }
        }
    }
}
