"""COCO's figures, through hotcoco. May import no other room of coco."""
