//! Memcached servers from a DNS SRV record, looked up once.

use std::error::Error;

use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::RData;
use hickory_resolver::{Resolver, ResolverBuilder};

/// `host:port` for each, sorted, so that replicas agree whatever order DNS answers in.
pub(super) fn servers(name: &str) -> Result<Vec<String>, Box<dyn Error>> {
    look_up(Resolver::builder_tokio()?, name)
}

fn look_up(
    resolver: ResolverBuilder<TokioRuntimeProvider>,
    name: &str,
) -> Result<Vec<String>, Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let found = runtime.block_on(async { resolver.build()?.srv_lookup(name).await })?;
    let servers = found
        .answers()
        .iter()
        .filter_map(|record| match &record.data {
            RData::SRV(server) => Some(format!("{}:{}", server.target.to_ascii(), server.port)),
            _ => None,
        });
    let mut servers: Vec<_> = servers.collect();
    servers.sort_unstable();
    Ok(servers)
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use hickory_resolver::config::{NameServerConfig, ResolverConfig};
    use hickory_resolver::proto::op::Message;
    use hickory_resolver::proto::rr::Record;
    use hickory_resolver::proto::rr::rdata::SRV;

    use super::*;

    #[test]
    fn the_records_become_sorted_servers() {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let mut server = NameServerConfig::udp(socket.local_addr().unwrap().ip());
        server.connections[0].port = socket.local_addr().unwrap().port();
        std::thread::spawn(move || {
            let mut packet = [0; 1500];
            let (length, client) = socket.recv_from(&mut packet).unwrap();
            let mut reply = Message::from_vec(&packet[..length])
                .unwrap()
                .into_response();
            for (host, port) in [("b.cache.example.", 2), ("a.cache.example.", 1)] {
                let data = RData::SRV(SRV::new(0, 0, port, host.parse().unwrap()));
                reply.add_answer(Record::from_rdata(
                    "_mc._tcp.cache.example.".parse().unwrap(),
                    60,
                    data,
                ));
            }
            socket.send_to(&reply.to_vec().unwrap(), client).unwrap();
        });
        let resolver = Resolver::builder_with_config(
            ResolverConfig::from_name_servers(vec![server]),
            Default::default(),
        );
        assert_eq!(
            look_up(resolver, "_mc._tcp.cache.example").unwrap(),
            ["a.cache.example.:1", "b.cache.example.:2"]
        );
    }
}
