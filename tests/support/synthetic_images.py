"""Non-photographic test images: a screenshot, charts, a logo and product images."""

from PIL import Image, ImageDraw


def _create_canvas(size, color="white"):
    image = Image.new("RGB", size, color)
    return image, ImageDraw.Draw(image)


def draw_screenshot():
    """Draw a page whose order number is legible only with `detail=high`."""
    image, draw = _create_canvas((1920, 1080), "#f4f5f7")
    draw.rectangle((0, 0, 1920, 70), "#1f2a44")
    draw.text((40, 18), "Garden Supplies", "white", font_size=30)
    for index, menu_item in enumerate(["Home", "Orders", "Returns", "Account", "Help"]):
        draw.text((40, 120 + 50 * index), menu_item, "#333", font_size=20)
    draw.rounded_rectangle((300, 120, 1800, 620), 12, "white", "#ccc")
    draw.text((340, 150), "Thank you for your order", "black", font_size=44)
    lines = ["Order number: 58273", "Watering can, green", "Delivery on Friday", "Total: $24.90"]
    for index, line in enumerate(lines):
        draw.text((340, 260 + 50 * index), line, "#222", font_size=17)
    draw.rounded_rectangle((340, 510, 560, 570), 8, "#2563eb")
    draw.text((450, 540), "Track parcel", "white", font_size=22, anchor="mm")
    return image


def draw_bar_chart():
    image, draw = _create_canvas((900, 600))
    draw.text((450, 40), "Rainfall by month", "black", font_size=34, anchor="mm")
    draw.line([(90, 90), (90, 520), (860, 520)], "black", 2)
    for index, (month, value) in enumerate({"Jan": 80, "Feb": 55, "Mar": 35, "Apr": 95}.items()):
        left_x = 140 + 180 * index
        draw.rectangle((left_x, 520 - 4 * value, left_x + 110, 519), "#3b82c4")
        draw.text((left_x + 55, 545), month, "black", font_size=22, anchor="mm")
        draw.text((left_x + 55, 505 - 4 * value), str(value), "black", font_size=20, anchor="mm")
    return image


def draw_pie_chart():
    image, draw = _create_canvas((800, 600))
    draw.text((400, 40), "Travel to work", "black", font_size=34, anchor="mm")
    slices = [
        ("Bus", -90, 70, "#e4572e"),
        ("Bike", 70, 190, "#29a19c"),
        ("Car", 190, 270, "#f3c623"),
    ]
    for index, (name, start_angle, end_angle, color) in enumerate(slices):
        draw.pieslice((90, 110, 530, 550), start_angle, end_angle, color)
        draw.rectangle((600, 240 + 50 * index, 625, 265 + 50 * index), color)
        draw.text((640, 240 + 50 * index), name, "black", font_size=24)
    return image


def draw_logo():
    image, draw = _create_canvas((600, 400))
    draw.ellipse((220, 40, 380, 200), "#0d6b64")
    draw.polygon([(250, 160), (300, 70), (350, 160)], "white")
    draw.text((300, 280), "NORTHPEAK", "#0d6b64", font_size=68, anchor="mm", stroke_width=1)
    return image


def draw_mug():
    image, draw = _create_canvas((800, 800))
    draw.ellipse((200, 590, 600, 650), "#e3e3e3")
    draw.ellipse((470, 310, 680, 530), outline="#b3261e", width=36)
    draw.rounded_rectangle((220, 240, 550, 620), 50, "#c62f26")
    draw.ellipse((220, 205, 550, 305), "#e2574c")
    draw.ellipse((240, 218, 530, 292), "#6d1712")
    return image


def draw_bottle():
    image, draw = _create_canvas((700, 900))
    draw.ellipse((210, 780, 490, 830), "#e3e3e3")
    draw.rounded_rectangle((305, 90, 395, 170), 12, "#222")
    draw.rectangle((315, 170, 385, 260), "#2f6fb7")
    draw.rounded_rectangle((235, 230, 465, 810), 70, "#2f6fb7")
    draw.rounded_rectangle((265, 300, 285, 740), 10, "#6fa3de")
    return image
