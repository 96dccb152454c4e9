//! Decodes the text files that users write, such as Dockerfiles.

/// UTF-8, or what Windows saves: UTF-8 or UTF-16 after a byte order mark, which is dropped. The
/// error is the number of the first line that is neither.
pub fn decode_text(bytes: &[u8]) -> Result<String, u32> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        (text, ..) => {
            let valid = text.split(['\0', char::REPLACEMENT_CHARACTER]).next().unwrap_or_default();
            Err(valid.split('\n').count() as u32)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_chooses_the_encoding_and_is_no_part_of_the_text() {
        for bytes in
            [&b"\xc3\xa9"[..], b"\xef\xbb\xbf\xc3\xa9", b"\xff\xfe\xe9\0", b"\xfe\xff\0\xe9"]
        {
            assert_eq!(decode_text(bytes).unwrap(), "é");
        }
        assert_eq!(decode_text(b"a\n\xe9"), Err(2));
        assert_eq!([&b"\xff\xfe\xe9"[..], b"a\0"].map(decode_text), [Err(1), Err(1)]);
    }
}
