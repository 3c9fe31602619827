"""Writes the invented invoices beside this file, each named after the program that wrote it.

Needs reportlab, fpdf2, python-docx, Pillow, img2pdf, pypdf, xlwt and odfpy, and LibreOffice, Pandoc and
ImageMagick.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import docx
import fpdf
import img2pdf
import odf.opendocument
import odf.table
import odf.text
import pypdf
import pypdf.annotations
import xlwt
from PIL import Image, ImageDraw
from reportlab import platypus
from reportlab.lib.styles import getSampleStyleSheet

SUPPLIER = "Müller & Söhne GmbH"
ROWS = [["Item", "Count", "Price"], ["Bolt M4_x20", "12", "3.50"], ["Oak shelf", "2", "89.00"]]
TOTAL = "Total: 220.00 EUR"


def run(*command):
    subprocess.run(command, check=True, capture_output=True)


def with_reportlab():
    """Three pages, on each of which the supplier is only in the letterhead."""

    def letterhead(canvas, _):
        canvas.drawString(72, 800, SUPPLIER)

    style = getSampleStyleSheet()["Normal"]
    table = platypus.Table(ROWS, style=[("GRID", (0, 0), (-1, -1), 0.5, "black")])
    parts = [table, platypus.Paragraph("Terms follow.", style), platypus.Paragraph(TOTAL, style)]
    story = [parts[0], platypus.PageBreak(), parts[1], platypus.PageBreak(), parts[2]]
    platypus.SimpleDocTemplate("reportlab.pdf").build(story, letterhead, letterhead)


def with_fpdf2():
    pdf = fpdf.FPDF()
    pdf.add_page()
    pdf.set_font("helvetica", size=11)
    pdf.write(8, SUPPLIER + "\n")
    with pdf.table(ROWS):
        pass
    pdf.write(8, "\n" + TOTAL)
    pdf.add_page()
    pdf.output("fpdf2.pdf")


def with_python_docx():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = SUPPLIER
    table = document.add_table(len(ROWS), 3, "Table Grid")
    for row, texts in zip(table.rows, ROWS, strict=True):
        for cell, text in zip(row.cells, texts, strict=True):
            cell.text = text
    total = document.add_paragraph("Total: ")
    total.add_run("220.00").bold = True
    total.add_run(" EUR")
    document.save("python-docx.docx")


def with_pandoc_and_libreoffice(scratch):
    lines = [f"| {' | '.join(row)} |" for row in [ROWS[0], ["---"] * 3, *ROWS[1:]]]
    source = scratch / "invoice.md"
    source.write_text("\n".join([f"# {SUPPLIER}", "", *lines, "", TOTAL, ""]))
    run("pandoc", source, "-o", "pandoc.docx")
    run("pandoc", source, "--standalone", "--metadata", "pagetitle=Invoice", "-o", "pandoc.html")
    (scratch / "libreoffice.docx").write_bytes(Path("python-docx.docx").read_bytes())
    for kind in ["pdf", "docx:MS Word 2007 XML", "html"]:
        run("soffice", "--headless", "--convert-to", kind, scratch / "libreoffice.docx")


def pictures():
    picture = Image.new("L", (320, 200), "white")
    ImageDraw.Draw(picture).text((20, 20), TOTAL)
    for kind in ["png", "jpg", "webp", "gif"]:
        picture.save(f"pillow.{kind}")
        run("convert", "pillow.png", "-strip", f"imagemagick.{kind}")
    picture.save("pillow-scan.pdf")
    Path("img2pdf-scan.pdf").write_bytes(img2pdf.convert(["pillow.png", "pillow.png"]))


def with_pypdf():
    for name, password in [("pypdf-password.pdf", "secret"), ("pypdf-no-copying.pdf", "")]:
        writer = pypdf.PdfWriter(clone_from="fpdf2.pdf")
        writer.encrypt(password, "owner", algorithm="RC4-128")
        writer.write(name)
    writer = pypdf.PdfWriter()
    for name in ["reportlab.pdf", "pillow-scan.pdf", *["reportlab.pdf"] * 9]:
        writer.append(name)
    writer.write("pypdf-partly-scanned.pdf")


def with_signs():
    """What a person sees, but is not written as plain text."""
    document = docx.Document()
    line = document.add_paragraph("Balance: ")
    line.add_run()._r.append(docx.oxml.OxmlElement("w:noBreakHyphen"))
    amount = line.add_run("250")
    amount.font.superscript = True
    before, change = amount._r.rPr, docx.oxml.OxmlElement("w:rPrChange")
    change.append(before)
    amount._r.get_or_add_rPr().append(change)
    line.add_run("1").font.superscript = True
    box = {docx.oxml.ns.qn("w:font"): "Wingdings", docx.oxml.ns.qn("w:char"): "F0FE"}
    line.add_run(" Paid ")._r.append(docx.oxml.OxmlElement("w:sym", box))
    document.save("python-docx-signs.docx")
    writer = pypdf.PdfWriter(clone_from="fpdf2.pdf")
    note = pypdf.annotations.FreeText(text="Due 2027-02-01", rect=(72, 600, 300, 620))
    writer.add_annotation(0, note)
    writer.write("pypdf-note.pdf")


def with_xlwt():
    book = xlwt.Workbook()
    book.add_sheet("Empty")
    sheet = book.add_sheet("Prices")
    formats = ["0.0%", '0 "€"', "00000"]
    for row, values in enumerate([["a", "b", "c"], [0.125, 900, 2134], [1 / 3, None, 7]]):
        for column, value in enumerate(values):
            sheet.write(row, column, value, xlwt.easyxf(num_format_str=formats[column]))
    sheet.row(2).hidden = True
    book.save("xlwt.xls")


def with_odfpy():
    def cell(shown, valuetype="string", **more):
        made = odf.table.TableCell(valuetype=valuetype, **more)
        made.addElement(odf.text.P(text=shown))
        return made

    share = cell("12.5%", "percentage", value=0.125, numberrowsspanned=2)
    yen = cell("900 JPY", "currency", value=900, numbercolumnsrepeated=2)
    rows = [
        ("visible", [cell("a"), cell("b"), cell("c")]),
        ("visible", [share, yen]),
        ("filter", [odf.table.CoveredTableCell(), cell("1.10", "float", value=1.1), cell("x")]),
    ]
    book, sheet = odf.opendocument.OpenDocumentSpreadsheet(), odf.table.Table(name="Prices")
    for visibility, cells in rows:
        row = odf.table.TableRow(visibility=visibility)
        for one in cells:
            row.addElement(one)
        sheet.addElement(row)
    book.spreadsheet.addElement(sheet)
    book.save("odfpy.ods")


os.chdir(Path(__file__).parent)
with_reportlab()
with_fpdf2()
with_python_docx()
with tempfile.TemporaryDirectory() as folder:
    with_pandoc_and_libreoffice(Path(folder))
pictures()
with_pypdf()
with_signs()
with_xlwt()
with_odfpy()
