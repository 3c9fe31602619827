//! Writes small PDFs, by ISO 32000.

/// With a page for each of the `texts`, which must be ASCII without parentheses.
pub fn of_pages(texts: &[String]) -> Vec<u8> {
    let shown =
        |text: &String| text.lines().map(|line| format!("({line}) '\n")).collect::<String>();
    let contents: Vec<String> = texts
        .iter()
        .map(|text| format!("BT /F 11 Tf 14 TL 72 780 Td\n{}ET", shown(text)))
        .collect();
    of_contents(&contents)
}

/// With a page for each of these streams of operators, which may use the font `/F`.
pub fn of_contents(contents: &[String]) -> Vec<u8> {
    let kids: String = (0..contents.len()).map(|page| format!("{} 0 R ", 4 + 2 * page)).collect();
    let mut objects = vec![
        "<< /Type /Catalog /Pages 2 0 R >>".to_owned(),
        format!("<< /Type /Pages /Kids [{kids}] /Count {} >>", contents.len()),
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>".to_owned(),
    ];
    for content in contents {
        let page = "/Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Resources << /Font << /F 3 0 R >> >>";
        objects.push(format!("<< {page} /Contents {} 0 R >>", objects.len() + 2));
        objects.push(format!("<< /Length {} >>\nstream\n{content}\nendstream", content.len()));
    }
    let size = objects.len() + 1;
    let (mut file, mut table) =
        ("%PDF-1.4\n".to_owned(), format!("xref\n0 {size}\n0000000000 65535 f \n"));
    for (object, number) in objects.iter().zip(1..) {
        table += &format!("{:010} 00000 n \n", file.len());
        file += &format!("{number} 0 obj\n{object}\nendobj\n");
    }
    format!(
        "{file}{table}trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{}\n%%EOF\n",
        file.len()
    )
    .into()
}

/// Its pages hold so many scattered words and lines that laying them out takes minutes.
pub fn endless() -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut mark = |_| {
        let (x, y) = (random.u32(..590), random.u32(..840));
        format!("BT /F 3 Tf {x} {y} Td (w) Tj ET {x} {y} 9 9 re S\n")
    };
    of_contents(&vec![(0..20_000).map(&mut mark).collect(); 40])
}
