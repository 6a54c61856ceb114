enabled: true
project: ${oc.env:WANDB_PROJECT,classlab}
entity: null
group: null  # null: a sweep's folder name
tags: []
upload_images: false  # send the most confident mistakes, as pictures
