//! Address ranges, of which the longest prefix wins. A lookup costs one probe for each prefix length in use.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use hashbrown::HashMap;
use ipnet::IpNet;

use super::address;

#[derive(Debug, Default)]
pub(super) struct Networks {
    nodes: HashMap<IpNet, usize>,
    /// Whether it is IPv4, and the length.
    prefixes: BTreeSet<(bool, Reverse<u8>)>,
}

impl Networks {
    /// `network` must have no host bits.
    pub(super) fn insert(&mut self, network: IpNet, node: usize) {
        self.nodes.insert(network, node);
        self.prefixes
            .insert((network.addr().is_ipv4(), Reverse(network.prefix_len())));
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = usize> {
        self.nodes.values().copied()
    }

    /// A network matches the ranges that hold all of it. A tunnel's address is tried as its IPv4 client first.
    pub(super) fn find(&self, value: &[u8]) -> Option<usize> {
        if self.nodes.is_empty() {
            return None;
        }
        let written = address::as_written(value)?;
        address::carried(written)
            .and_then(|client| self.holding(client))
            .or_else(|| self.holding(written))
    }

    fn holding(&self, client: IpNet) -> Option<usize> {
        let (address, longest) = (client.addr(), client.prefix_len());
        let mut prefixes = self
            .prefixes
            .iter()
            .filter(|(v4, Reverse(length))| *v4 == address.is_ipv4() && *length <= longest);
        prefixes.find_map(|(_, Reverse(length))| {
            self.nodes
                .get(&IpNet::new(address, *length).ok()?.trunc())
                .copied()
        })
    }
}
