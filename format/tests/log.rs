use tensortap_format::entry::Entry;
use tensortap_format::log::{LogError, LogReader, write_entry, write_preamble};

fn whole_log() -> Vec<u8> {
    let mut bytes = Vec::new();
    write_preamble(&mut bytes);
    [Entry::Gap("why".into()), Entry::End].iter().for_each(|entry| write_entry(entry, &mut bytes));
    bytes
}

fn read(bytes: &[u8]) -> Result<[Entry; 2], LogError> {
    let mut reader = LogReader::new(bytes)?;
    Ok([reader.read_entry()?, reader.read_entry()?])
}

#[test]
fn a_whole_log_reads_back() {
    assert_eq!(read(&whole_log()).unwrap(), [Entry::Gap("why".into()), Entry::End]);
}

#[test]
fn a_log_cut_anywhere_is_reported_as_cut() {
    let log = whole_log();
    assert!((0..log.len()).all(|length| matches!(read(&log[..length]), Err(LogError::Cut(_)))));
}

#[test]
fn any_flipped_bit_is_an_error() {
    for bit in 0..8 * whole_log().len() {
        let mut log = whole_log();
        log[bit / 8] ^= 1 << (bit % 8);
        assert!(read(&log).is_err(), "bit {bit}");
    }
}

#[test]
fn a_newer_version_says_to_upgrade() {
    let mut log = whole_log();
    log[8] = 2;
    assert!(read(&log).unwrap_err().to_string().contains("upgrade tensortap"));
}
