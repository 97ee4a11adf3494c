//! A client's view through a real Envoy, with `failure_mode_deny` on so that an error cannot pass for a 200.

use crate::servers::free_port;
use crate::support::envoy::Envoy;

#[test]
fn the_demo_fails_closed_without_weir() {
    let envoy = Envoy::in_front_of(&[&format!("127.0.0.1:{}", free_port())]).start();
    assert_eq!(envoy.get("/", &[("x-api-key", "alice")]).status, 500);
    assert_eq!(envoy.get("/", &[]).body, "hello\n", "a request with no key is not checked");
}
