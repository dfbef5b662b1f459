pub(crate) fn tests() -> Vec<jitport_tests::harness::Trial> {
    vec![]
}
